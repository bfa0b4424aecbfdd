"""The papers behind what a model uses, for its card."""

from typing import NamedTuple

from ..core.storage import Json


class Citation(NamedTuple):
    method: str
    title: str
    arxiv: str


LOCAT = ("Locality-Attending Vision Transformer", "2603.04892")


def model_citations(config: Json) -> list[Citation]:
    has_test_time_register = bool(config.get("register_neurons"))
    untrained_registers = config.get("num_test_time_registers", 1) if has_test_time_register else 0
    uses = [
        (config.get("use_gaussian_bias"), Citation("Gaussian attention bias", *LOCAT)),
        (config.get("pooling") == "prr", Citation("PRR pooling", *LOCAT)),
        (
            config.get("num_register_tokens", 0) > untrained_registers,
            Citation("Registers", "Vision Transformers Need Registers", "2309.16588"),
        ),
        (
            has_test_time_register,
            Citation("Test-time registers", "Vision Transformers Don't Need Trained Registers", "2506.08010"),
        ),
        (
            config.get("position_embedding_type") == "rope",
            Citation("Mixed RoPE", "Rotary Position Embedding for Vision Transformer", "2403.13298"),
        ),
        (config.get("num_jumbo_tokens"), Citation("Jumbo token", "arXiv 2502.15021", "2502.15021")),
        ("window_size" in config, Citation("Shifted windows", "Swin Transformer", "2103.14030")),
    ]
    return [citation for is_used, citation in uses if is_used]
