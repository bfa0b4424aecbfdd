"""The Jumbo token (arXiv 2502.15021): several class tokens in attention, one wide vector in the MLP."""

from torch import Tensor, nn
from transformers.activations import ACT2FN

from .configuration_locality_vit import LocalityViTConfig

JUMBO_EPS = 1e-5  # of the wide vector's LayerNorms and of both final ones


class JumboMLP(nn.Module):
    """JD -> 4JD -> JD. All blocks share one."""

    def __init__(self, config: LocalityViTConfig) -> None:
        super().__init__()
        width = config.num_jumbo_tokens * config.hidden_size
        self.fc1 = nn.Linear(width, 4 * width)
        self.activation = ACT2FN[config.hidden_act]
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, joined: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(joined)))


class JumboLayerNorm(nn.LayerNorm):
    """One LayerNorm over the joined tokens: (batch, J, D) -> (batch, J * D)."""

    def __init__(self, config: LocalityViTConfig) -> None:
        super().__init__(config.num_jumbo_tokens * config.hidden_size, eps=JUMBO_EPS)

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens.flatten(1))
