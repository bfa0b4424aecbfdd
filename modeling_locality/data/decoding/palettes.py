"""Noticing palette masks whose indices mean another colour from file to file."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .masks import describe_value

_MOST_PAIRS = 4096


@dataclass
class PaletteSurvey:
    first_file: dict[tuple[int, int], str] = field(default_factory=dict)  # by (index, colour)
    has_gaps: bool = False  # whether a file skips an index, which a palette made for that file alone never does

    def add(self, colors: Mapping[int, int], name: str) -> None:
        self.merge(PaletteSurvey(dict.fromkeys(colors.items(), name), max(colors, default=-1) >= len(colors)))

    def merge(self, other: "PaletteSurvey") -> None:
        if len(self.first_file) < _MOST_PAIRS:
            for pair, name in other.first_file.items():
                self.first_file.setdefault(pair, name)
        self.has_gaps |= other.has_gaps

    def conflict(self) -> str | None:
        """Describe an index that has two colours, if there is one."""
        seen: dict[int, tuple[int, str]] = {}
        for (index, color), name in self.first_file.items():
            first_color, first_name = seen.setdefault(index, (color, name))
            if first_color != color:
                return (
                    f"The masks' palettes differ: index {index} is {describe_value(first_color)} in {first_name} and "
                    f"{describe_value(color)} in {name}."
                )
        return None

    def colors_are_classes(self) -> bool:
        """Say whether the indices are arbitrary: each file counts them up from 0, or one colour has several."""
        colors = [color for _, color in self.first_file]
        return not self.has_gaps or len(set(colors)) < len(colors)
