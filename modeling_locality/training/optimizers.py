"""Parameter groups, and Muon for the hidden matrices."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat
from torch import nn
from torch.overrides import TorchFunctionMode

from ..backbones.spec import is_gaussian_bias
from ..core.devices import has_fast_bf16
from ..core.options import Options

_NOT_DECAYED = re.compile(r"token|position|frequencies|pooler\.probe")
_BLOCK = re.compile(r"(.*(?:layers?|blocks)\.\d+)\.")
_HEAD = re.compile(r"(^|\.)(classifier|\w*head)\.")
_GATE_SPEEDUP = 10  # a gate must travel from 0 to about 1, much further than a weight does


@dataclass(kw_only=True, frozen=True)
class OptimizerOptions(Options):
    """How learning rates differ between parameters.

    Attributes:
        layer_decay: Each block, from the last one down, learns at this share of the rate of the one above.
        head_learning_rate: The task head's rate. By default `learning_rate`.
        bias_learning_rate: The Gaussian bias's rate, with ten times this for its gates. By default its block's.
        use_muon: Train the blocks' matrices with Muon and the rest with AdamW, at the same rate.
    """

    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    head_learning_rate: NonNegativeFloat | None = None
    bias_learning_rate: NonNegativeFloat | None = None
    use_muon: bool = False


def is_decayed(name: str, parameter: nn.Parameter) -> bool:
    """Say whether a parameter gets weight decay. Matrices do, except tokens, position tables and RoPE's frequencies."""
    return parameter.ndim > 1 and not _NOT_DECAYED.search(name)


def _block_of(name: str) -> str | None:
    match = _BLOCK.match(name)
    return match[1] if match else None


def _learning_rate(name: str, blocks: list[str], base_rate: float, options: OptimizerOptions) -> float:
    if _HEAD.search(name) and options.head_learning_rate is not None:
        return options.head_learning_rate
    if is_gaussian_bias(name) and options.bias_learning_rate is not None:
        return options.bias_learning_rate * (_GATE_SPEEDUP if name.endswith(".gate") else 1)
    block = _block_of(name)
    if block is not None:
        return base_rate * options.layer_decay ** (len(blocks) - blocks.index(block))
    if "embeddings." in name:
        return base_rate * options.layer_decay ** (len(blocks) + 1)
    return base_rate


def parameter_groups(
    model: nn.Module, learning_rate: float, weight_decay: float, options: OptimizerOptions
) -> list[dict[str, Any]]:
    """Group the trained parameters by learning rate, by weight decay, and by whether Muon trains them."""
    named = list(model.named_parameters())
    blocks: list[str] = []
    for name, _ in named:
        block = _block_of(name)
        if block and block not in blocks:
            blocks.append(block)
    new_gates = {module.gate for module in model.modules() if getattr(module, "gate_scale", None)}
    groups: dict[tuple[float, float, bool], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in named:
        if not parameter.requires_grad:
            continue
        rate = _learning_rate(name, blocks, learning_rate, options)
        if parameter in new_gates and options.bias_learning_rate is None:
            rate = learning_rate  # Layer decay protects pretrained weights. It would keep the early gates shut.
        decayed = is_decayed(name, parameter)
        is_hidden_matrix = bool(_block_of(name)) and decayed and parameter.ndim == 2 and not is_gaussian_bias(name)
        groups[rate, weight_decay if decayed else 0.0, options.use_muon and is_hidden_matrix].append(parameter)
    # The Trainer logs the first group's rate, so the group nearest to `learning_rate` goes first.
    ordered = sorted(groups.items(), key=lambda item: abs(item[0][0] - learning_rate))
    return [
        {"params": parameters, "lr": rate, "weight_decay": decay, "muon": muon}
        for (rate, decay, muon), parameters in ordered
    ]


class _ProductsInFloat32(TorchFunctionMode):
    """Computes matrix products in float32, and rounds the results to the inputs' dtype.

    Muon multiplies in bfloat16. A CPU that emulates that can spend a third of a small model's step there.
    """

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        if func in (torch.Tensor.matmul, torch.addmm):
            return func(*(matrix.float() for matrix in args), **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


class MuonWithAdamW(torch.optim.Optimizer):
    """One optimizer that runs torch's Muon on the groups marked `muon`, and AdamW on the others.

    timm's Muon also combines the two, but it cannot step with the parameter groups that stored checkpoints hold.
    """

    def __init__(self, groups: list[dict[str, Any]], **adamw_options: Any) -> None:
        self._parts: dict[bool, torch.optim.Optimizer] = {}
        matrices = [group for group in groups if group["muon"]]
        others = [group for group in groups if not group["muon"]]
        if matrices:
            # This scaling gives Muon's updates AdamW's size, so that one rate and one decay suit both.
            self._parts[True] = torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw")
        if others:
            self._parts[False] = torch.optim.AdamW(others, **adamw_options)
        super().__init__(groups, {})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for is_muon, part in self._parts.items():
            # Loading a checkpoint replaces our groups and state, so both optimizers get them anew at each step.
            part.param_groups = [group for group in self.param_groups if group["muon"] == is_muon]
            part.state = self.state
            device = part.param_groups[0]["params"][0].device
            is_emulated = is_muon and device.type == "cpu" and not has_fast_bf16(device)
            with _ProductsInFloat32() if is_emulated else nullcontext():
                part.step()
