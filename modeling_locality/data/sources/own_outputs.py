"""Recognises our own reports, runs and predictions inside a data folder, so that they do not become data."""

import re
from collections import defaultdict

from ...core import files
from .listing import Listing, Parts

_PLOTS = r"mad_and_entropy|planes?|self_and_prefix|outliers|outlier_places|gaussians|history|score|min_mad"
_PLOT_FILE = re.compile(rf"({_PLOTS}|samples_\d+|curves_\d+)\.png")
_BESIDE_A_REPORT = {files.METRICS_FILE, files.SUMMARY_CSV_FILE, files.SCORES_FILE, "curves_1.png"}
_BESIDE_MASKS = {files.LEGEND_FILE, files.LABELS_FILE, files.OVERLAYS_FOLDER, files.CONFIDENCE_FOLDER}


def own_outputs(listing: Listing) -> list[Parts]:
    """Return the pictures that we wrote. They are recognised by the other files that we write beside them."""
    entries: dict[Parts, set[str]] = defaultdict(set)  # the names of each folder's files and subfolders
    for parts in listing.files:
        for depth, name in enumerate(parts):
            entries[parts[:depth]].add(name)
    own_entries: dict[Parts, set[str]] = defaultdict(set)
    for folder, names in entries.items():
        own = own_entries[folder]
        if files.CONFIG_FILE in names:
            own.add(files.CARD_PLOT_FILE)
        if files.REPORT_FILE in names and names & _BESIDE_A_REPORT:
            own.update(filter(_PLOT_FILE.fullmatch, names))
        if files.CHECK_FILE in names or names == {files.SAMPLES_FILE}:
            own.add(files.SAMPLES_FILE)
        if {files.LEGEND_FILE, files.OVERLAYS_FOLDER} <= names:
            own.update((files.OVERLAYS_FOLDER, files.CONFIDENCE_FOLDER))
            # Predicted masks are kept if they lie beside photos or at the top, where they are labels to train on.
            # Polygons take their place, since those are what the user corrects.
            has_polygons = names & {files.LABELME_FOLDER, files.COCO_FOLDER}
            if has_polygons or (folder and names <= {files.MASKS_FOLDER, *_BESIDE_MASKS}):
                own.add(files.MASKS_FOLDER)
        if {files.FEATURES_FOLDER, files.PCA_FOLDER} <= names and listing.path((*folder, files.RECORD_FILE)).exists():
            own.add(files.PCA_FOLDER)

    def is_own(parts: Parts) -> bool:
        return any(name in own_entries[parts[:depth]] for depth, name in enumerate(parts))

    return list(filter(is_own, listing.files))
