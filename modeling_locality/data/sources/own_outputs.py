"""Leaving out the reports, runs and predictions of ours that lie inside a data folder."""

import re
from collections import defaultdict

from ...core import files
from .listing import Listing, Parts

_PLOT = re.compile(
    r"(mad_and_entropy|planes?|self_and_prefix|outliers|outlier_places|samples_\d+|gaussians|history|curves_\d+|score|min_mad)\.png"
)


def _own_entries(names: set[str], is_top: bool) -> set[str]:
    """Return what is ours among a folder's files and subfolders, by the files that we write beside it."""
    own = set()
    if files.CONFIG_FILE in names:
        own.add(files.CARD_PLOT_FILE)
    if files.REPORT_FILE in names and names & {
        files.METRICS_FILE,
        files.SUMMARY_CSV_FILE,
        files.SCORES_FILE,
        "curves_1.png",
    }:
        own.update(filter(_PLOT.fullmatch, names))
    if files.CHECK_FILE in names or names == {files.SAMPLES_FILE}:
        own.add(files.SAMPLES_FILE)
    if {files.LEGEND_FILE, files.OVERLAYS_FOLDER} <= names:
        own.add(files.OVERLAYS_FOLDER)
        # Beside their photos, predicted masks are labels to train on.
        if not is_top and names <= {files.LEGEND_FILE, files.OVERLAYS_FOLDER, files.MASKS_FOLDER}:
            own.add(files.MASKS_FOLDER)
    if {files.RECORD_FILE, files.FEATURES_FOLDER, files.PCA_FOLDER} <= names:
        own.add(files.PCA_FOLDER)
    return own


def without_own_outputs(listing: Listing) -> Listing:
    entries: dict[Parts, set[str]] = defaultdict(set)
    for parts in listing.files:
        for depth, name in enumerate(parts):
            entries[parts[:depth]].add(name)
    for folder, names in entries.items():
        if files.PCA_FOLDER in names and listing.root.joinpath(*folder, files.RECORD_FILE).exists():
            names.add(files.RECORD_FILE)  # hidden files are not listed
    own = {(*folder, name) for folder, names in entries.items() for name in _own_entries(names, not folder)}
    kept = [parts for parts in listing.files if not any(parts[: end + 1] in own for end in range(len(parts)))]
    return Listing(listing.root, kept)
