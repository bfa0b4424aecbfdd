"""A part of a page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass
class Section:
    """A part of the page: a title, a caption, and pictures (by their captions), a table or a list of points.

    `shades` tints some cells of the table, by (row, column), from 0 to 1.
    """

    title: str
    text: str = ""
    pictures: list[tuple[str, str]] = field(default_factory=list)
    table: Sequence[Sequence[str]] = ()
    shades: Mapping[tuple[int, int], float] = field(default_factory=dict)
    points: Sequence[str] = ()
    is_folded: bool = False
