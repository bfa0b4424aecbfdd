"""Finds a data set's labels and decides its classes. Training, scoring and `check` all do that in the same way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..transforms.photos import Intensity
from .classes.class_files import given_class_names
from .classes.joining import join_sources
from .classes.mask_classes import MaskClassFinder, must_read_by_color
from .classes.mask_rules import MaskClasses
from .decoding.masks import MaskFormat
from .options import DataOptions, MaskOptions
from .records import Record, Records, SplitChooser
from .sources.finding import Wanted, find_source
from .splitting import joined, only_labelled
from .survey import Survey, Surveyor
from .unlabeled import list_unlabeled


@dataclass(kw_only=True, frozen=True)
class Trained:
    """How a model's training data was read, so that new data is read in the same way."""

    intensity: Intensity | None = None
    classes: Sequence[str] | None = None  # given when the model's own head is scored; the data's classes must match
    mask_format: MaskFormat | None = None


class Labels:
    """A labelled data set, in which labels of several formats have become one `source`.

    Attributes:
        options, masks: The given options, with what the data itself implies, such as that its labels are sparse.
        unlabeled: The photos of `unlabeled_data`.
    """

    def __init__(
        self,
        options: DataOptions,
        masks: MaskOptions,
        wanted: Wanted,
        trained: Trained,
        unlabeled_data: str | None,
        choose: SplitChooser | None = None,
    ) -> None:
        is_sparse = masks.sparse_labels or (wanted == "masks" and _has_the_runs_sparse_labels(options))
        options = replace(options, is_sparse=is_sparse)
        self.unlabeled: Sequence[Record] | None = None
        notices: list[str] = []
        if unlabeled_data:
            self.unlabeled, options = list_unlabeled(unlabeled_data, options, notices)
        source = self.source = find_source(options, wanted, choose)
        source.notices += notices
        if not is_sparse and source.has_only_clicks:
            source.notices.append("The labels are only points, so the pixels that they leave unmarked are ignored.")
        is_sparse |= source.has_only_clicks
        self.options = replace(options, is_sparse=is_sparse)
        self.masks = replace(masks, sparse_labels=is_sparse)
        self.trained = trained

        by_color = bool(masks.color_map)
        if trained.mask_format and masks.label_map in (None, "compact") and source.mask_values is None:
            by_color |= trained.mask_format.by_color and trained.mask_format.sparse == is_sparse
        reading = replace(self.options, bands=options.intensity.over(trained.intensity).bands)
        is_check = wanted == "either"  # one process may make a check alone
        self.surveyor = Surveyor(reading, "mask" if source.has_masks else "label", by_color, distributed=not is_check)
        self._joined: MaskClasses | None = None
        if source.others:
            first = {"the labels": only_labelled(joined(source.splits.values()))}
            finder = self._finder(first, self.survey(first))
            classes = finder.find(trained.classes, trained.mask_format)
            self.source, self._joined = join_sources(source, classes, may_add=not trained.classes)
            self.surveyor = replace(self.surveyor, by_color=classes.format.by_color)
        if self.source.num_guesses:
            self.source.notices.append(
                f"{self.source.num_guesses} labels are guesses: `predict` wrote their files, and nobody has changed "
                "them since. A guess may be trained on, but is never scored or held out."
            )

    def survey(self, splits: Mapping[str, Records]) -> dict[str, Survey]:
        return {name: self.surveyor(records, name) for name, records in splits.items()}

    def mask_classes(self, splits: Mapping[str, Records], surveys: dict[str, Survey]) -> MaskClasses:
        """Decide and check the classes. If the masks turn out to be read by colour, their `surveys` are replaced."""
        finder = self._finder(splits, surveys)
        classes = self._joined or finder.find(self.trained.classes, self.trained.mask_format)
        finder.check(classes, self.trained.classes, self.trained.mask_format)
        return classes

    def _finder(self, splits: Mapping[str, Records], surveys: dict[str, Survey]) -> MaskClassFinder:
        if not self._joined and must_read_by_color(self.source, Survey.total(surveys.values()), self.masks):
            self.surveyor = replace(self.surveyor, by_color=True)
            surveys.update(self.survey(splits))
        return MaskClassFinder(self.source, Survey.total(surveys.values()), self.masks, given_class_names(self.options))


def _has_the_runs_sparse_labels(options: DataOptions) -> bool:
    """Say whether the data holds labels that the model's run read as clicks or scribbles."""
    if not options.seen.sparse_labels or options.streaming:
        return False
    options = replace(options, is_sparse=True, check_data=False)
    survey = Surveyor(options, "mask")(joined(find_source(options, "masks").splits.values()), "the labels")
    return any(photo.labelled in options.seen.sparse_labels for photo in survey.photos.values())
