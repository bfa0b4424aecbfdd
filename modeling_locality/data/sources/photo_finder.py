"""Finding the photo that a label file means, by a path that was written on another machine."""

from collections import defaultdict
from collections.abc import Iterable

from ..records import clean_name, role_in, split_role
from .listing import Parts


def path_parts(path: str) -> Parts:
    return tuple(part for part in path.strip().replace("\\", "/").split("/") if part not in ("", ".", ".."))


def folded(parts: Parts) -> Parts:
    return tuple(clean_name(part).casefold() for part in parts)


class PhotoFinder:
    """Matches the longest end of a path, in any letter case and with either slash."""

    def __init__(self, images: Iterable[Parts]) -> None:
        self._by_end: dict[Parts, list[Parts]] = defaultdict(list)
        for parts in images:
            key = folded(parts)
            for start in range(len(key)):
                self._by_end[key[start:]].append(parts)

    def find(self, path: str, split: str | None = None) -> list[Parts]:
        """Return the photos that fit. Of several, those spelt exactly so or in the folder of `split` are preferred."""
        written = path_parts(path)
        ends = (folded(written[start:]) for start in range(len(written)))
        found = next((self._by_end[end] for end in ends if end in self._by_end), [])
        if len(found) > 1:
            found = [parts for parts in found if parts[-1] == written[-1]] or found
        if len(found) > 1 and split:
            found = [parts for parts in found if split_role(role_in(parts[:-1]) or "") == split_role(split)] or found
        return found


def not_found(path: str, found: list[Parts]) -> str:
    return f"{'several images match' if found else 'there is no image'} {path!r}"
