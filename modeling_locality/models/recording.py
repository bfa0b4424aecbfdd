"""Keeping the hidden states and attentions that a caller asked for, in the encoder's own loop."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

# `output_hidden_states`: all or none, or the indices of some. 0 is the embedding.
Selection = bool | int | Sequence[int] | None


def selected_states(config: PreTrainedConfig, selection: Selection) -> set[int] | None:
    """Return the indices from 0 of the hidden states to keep, or None if none were asked for."""
    count = len(config.stage_names)
    if selection is None:
        selection = config.output_hidden_states
    if isinstance(selection, bool):
        return set(range(count)) if selection else None
    indices = [selection] if isinstance(selection, int) else selection
    return {index % count for index in indices if -count <= index < count} if indices else None


class Recording:
    """One forward pass's optional outputs. As in transformers, a hidden state that is not selected is None."""

    def __init__(self, config: PreTrainedConfig, options: Mapping[str, Any]) -> None:
        attentions = options.get("output_attentions")
        self.wants_attentions: bool = config.output_attentions if attentions is None else attentions
        self._selected = selected_states(config, options.get("output_hidden_states"))
        self._ties_last = options.get("tie_last_hidden_states", getattr(config, "tie_last_hidden_states", False))
        self._states: list[Tensor | None] = []
        self._attentions: list[Tensor] = []

    def add_state(self, hidden_states: Tensor) -> None:
        is_wanted = self._selected is not None and len(self._states) in self._selected
        self._states.append(hidden_states if is_wanted else None)

    def add_attention(self, probabilities: Tensor | None) -> None:
        if self.wants_attentions and probabilities is not None:
            self._attentions.append(probabilities)

    def outputs(self, last_hidden_state: Tensor) -> dict[str, tuple | None]:
        if self._ties_last and self._states[-1] is not None:
            self._states[-1] = last_hidden_state
        return {
            "hidden_states": None if self._selected is None else tuple(self._states),
            "attentions": tuple(self._attentions) if self.wants_attentions else None,
        }
