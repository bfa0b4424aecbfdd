"""Compiles the Triton kernels without a GPU, and counts their inner loop's PTX instructions, registers and spills."""

import argparse
import re
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from modeling_locality.backbones import gaussian_kernels
from modeling_locality.backbones.gaussian_flash import TILE_SHAPES, kernel_settings
from modeling_locality.reports.formatting import markdown_table

KERNELS = ("forward", "query_gradients", "key_gradients")
_TOKEN_TENSORS = ("Q", "K", "V", "Output", "GradOutput", "GradQ", "GradK", "GradV")
_INSTRUCTION = re.compile(r"^\s+(@\S+\s+)?([a-z][\w.:]*)\s*([^;\n]*)", re.MULTILINE)
_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int


def compile_kernel(
    name: str,
    capability: int,
    tile: tuple[int, int],
    width: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    **changes: Any,
) -> Any:
    """Compile as a launch would with aligned tensors, whose addresses and strides are multiples of 16."""
    kernel = getattr(gaussian_kernels, name)
    constants, options = kernel_settings(name, width, dtype, tile, capability)
    aligned = [["tt.divisibility", 16]]
    signature: dict[str, object] = {}
    attributes: dict[tuple[int, ...], object] = {}
    for index, argument in enumerate(kernel.arg_names):
        if argument in constants:
            signature[argument] = "constexpr"
        elif argument.endswith("strides"):
            signature[argument] = ("i32",) * 3
            attributes |= {(index, axis): aligned for axis in range(3) if width % 16 == 0}
        elif argument[0].isupper():
            signature[argument] = f"*{_TYPES[dtype]}" if argument in _TOKEN_TENSORS else "*fp32"
            attributes[(index,)] = aligned
        else:
            signature[argument] = "fp32" if argument == "scale" else "i32"
    source = ASTSource(kernel, signature, constants | changes, attributes)
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


def resources(compiled: Any) -> Resources:
    """Read what the compiled code needs. A kernel uses its stack only for registers that it spills."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    return Resources(int(registers), int(stack), compiled.metadata.shared)


def inner_loop_paths(compiled: Any) -> list[list[str]]:
    """Return the operations on each path once round the inner loop, from the shortest path to the longest."""
    pieces = re.split(r"^\$L__(BB\w+):", compiled.asm["ptx"], flags=re.MULTILINE)[1:]
    blocks = dict(zip(pieces[::2], pieces[1::2], strict=True))
    following = dict(pairwise(blocks))
    header = next(label for label, code in blocks.items() if "This Inner Loop Header" in code)

    def paths_from(label: str, is_start: bool = False) -> list[list[str]]:
        if label == header and not is_start:
            return [[]]
        if label != header and f"Header={header} " not in blocks[label].partition(";")[0]:  # It leaves the loop.
            return []
        paths = []
        operations = []
        for condition, operation, operands in _INSTRUCTION.findall(blocks[label]):
            operations.append(operation)
            if operation.startswith("bra"):
                paths += [operations + rest for rest in paths_from(operands.removeprefix("$L__"))]
                if not condition:
                    return paths
        return paths + [operations + rest for rest in paths_from(following[label])]

    return sorted(paths_from(header, is_start=True), key=len)


def _exponentials(path: list[str]) -> int:
    return sum(operation.startswith("ex2") for operation in path)


def _summary(path: list[str]) -> str:
    return f"{len(path)} ({_exponentials(path)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capabilities", nargs="+", type=int, default=[80, 90])
    parser.add_argument("--tiles", nargs="+", type=int, default=[4], choices=[rows for rows, _ in TILE_SHAPES])
    options = parser.parse_args()
    paths_shown = ("Cheapest, no bias", "Cheapest, far", "Costliest, no bias", "Costliest, near")
    rows: list[tuple[str, ...]] = [("Kernel", "GPU", "Tile", *paths_shown, "Registers", "Spilled bytes")]
    for name in KERNELS:
        for capability in options.capabilities:
            for tile in (shape for shape in TILE_SHAPES if shape[0] in options.tiles):
                biased = compile_kernel(name, capability, tile)
                plain = inner_loop_paths(compile_kernel(name, capability, tile, HAS_BIAS=False))
                paths = inner_loop_paths(biased)
                needs = resources(biased)
                counts = map(_summary, (plain[0], paths[0], plain[-1], paths[-1]))
                rows.append((name, f"sm_{capability}", "{}x{}".format(*tile), *counts, *map(str, needs[:2])))
    print(f"Triton {triton.__version__}, bfloat16, width 64. Instructions per thread and tile (exponentials).\n")
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
