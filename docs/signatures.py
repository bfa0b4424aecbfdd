"""Lists the signature of every public name, for the reference page."""

import ast
import dataclasses
import inspect
import textwrap
from collections.abc import Callable

from transformers import PreTrainedConfig, PreTrainedModel

import modeling_locality
from modeling_locality.backbones.options import option_types

_WIDTH = 116


def _wrapped(name: str, arguments: list[str], result: str = "") -> str:
    line = f"{name}({', '.join(arguments)}){result}"
    if len(line) <= _WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {argument}," for argument in arguments), f"){result}"])


def _argument(argument: ast.arg, default: ast.expr | None = None, stars: str = "") -> str:
    kind = ast.unparse(argument.annotation).strip("'") if argument.annotation else ""
    text = f"{stars}{argument.arg}: {kind}"
    return f"{text} = {ast.unparse(default)}" if default else text


def _function(name: str, function: Callable) -> str:
    [node] = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(function)))).body
    assert isinstance(node, ast.FunctionDef)
    found = node.args
    positional = [argument for argument in (*found.posonlyargs, *found.args) if argument.arg != "self"]
    no_defaults = [None] * (len(positional) - len(found.defaults))
    defaults = [*no_defaults, *found.defaults]
    arguments = list(map(_argument, positional, defaults))
    if found.vararg:
        arguments.append(_argument(found.vararg, stars="*"))
    elif found.kwonlyargs:
        arguments.append("*")
    arguments += map(_argument, found.kwonlyargs, found.kw_defaults)
    if found.kwarg:
        arguments.append(_argument(found.kwarg, stars="**"))
    if node.name == "__init__" or node.returns is None:
        return _wrapped(name, arguments)
    return _wrapped(name, arguments, f" -> {ast.unparse(node.returns)}")


def _field(field: dataclasses.Field) -> str:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return field.name if default is dataclasses.MISSING else f"{field.name}={default!r}".replace(" ", "")


def _dataclass(owner: type) -> str:
    fields = [field for field in dataclasses.fields(owner) if field.init]
    if issubclass(owner, PreTrainedConfig):
        arguments = ["*", *(_field(field) for field in fields if field.name in option_types(owner)), "**kwargs"]
    else:
        positional = (_field(field) for field in fields if not field.kw_only)
        arguments = [*positional, "*", *(_field(field) for field in fields if field.kw_only)]
    lines = textwrap.fill(", ".join(arguments), _WIDTH, initial_indent="    ", subsequent_indent="    ")
    return f"{owner.__name__}(\n{lines},\n)"


def _signature(name: str) -> str:
    value = getattr(modeling_locality, name)
    if not inspect.isclass(value):
        return _function(name, value)
    if issubclass(value, PreTrainedModel):
        return _function(f"{name}(config).forward", inspect.getattr_static(value, "forward"))
    if issubclass(value, Exception):
        return f"{name}(message)"
    if dataclasses.is_dataclass(value):
        return _dataclass(value)
    return _function(name, value.__init__)


def signatures() -> str:
    return "```text\n" + "\n\n".join(map(_signature, modeling_locality.__all__)) + "\n```\n"
