"""Values as the cells of a table."""

from collections.abc import Mapping


def cell_text(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def single_figures(record: Mapping[str, object]) -> dict[str, object]:
    """Return the entries of a record that fit in one cell."""
    entries = ((name, value) for name, value in record.items() if name != "format_version")
    return {name: value for name, value in entries if isinstance(value, int | float | str)}
