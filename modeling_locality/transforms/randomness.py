"""Gives each data set row its own random numbers, so that augmentation does not depend on workers or resuming."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _scramble(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's output function (Steele, Lea and Flood, 2014)."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def sample_seeds(context: Sequence[int], indices: Sequence[int] | np.ndarray) -> list[int]:
    """Return one seed per index. Another `context`, such as another (seed, epoch), gives unrelated seeds."""
    base = np.random.SeedSequence([value % 2**64 for value in context]).generate_state(1, np.uint64)
    return (_scramble(base + np.asarray(indices, dtype=np.uint64) * _GOLDEN) >> np.uint64(1)).tolist()


class RowRandom:
    """Draws one number per row at each call, from the row's `sample_seed`. torch's generator seeds rows without one."""

    def __init__(self, rows: Sequence[Mapping[str, Any]]) -> None:
        seeds = [row.get("sample_seed") for row in rows]
        if None in seeds:
            drawn = torch.randint(2**62, (len(rows),)).tolist()
            seeds = [fresh if seed is None else seed for seed, fresh in zip(seeds, drawn, strict=True)]
        self._state = _scramble(np.array([int(seed or 0) % 2**64 for seed in seeds], dtype=np.uint64))

    def _next(self) -> np.ndarray:
        self._state = self._state + _GOLDEN
        return _scramble(self._state)

    def uniform(self) -> np.ndarray:
        return (self._next() >> np.uint64(11)) * 2.0**-53

    def integers(self, stop: int | np.ndarray) -> np.ndarray:
        return (self.uniform() * stop).astype(np.int64)

    def per_row(self) -> list[np.random.Generator]:
        """Return a generator for each row, for augmentations that go image by image."""
        return [np.random.default_rng(seed) for seed in self._next().tolist()]

    def shared(self) -> np.random.Generator:
        """Return one generator for the whole batch, whose seed depends on every row."""
        return np.random.default_rng(int(np.bitwise_xor.reduce(_scramble(self._next().cumsum()))))
