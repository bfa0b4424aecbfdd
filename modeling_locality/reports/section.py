"""A part of a page."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Section:
    """A part of the page: a title, a caption, and pictures (by their captions) or a table."""

    title: str
    text: str = ""
    pictures: list[tuple[str, str]] = field(default_factory=list)
    table: Sequence[Sequence[str]] = ()
