"""Decides the classes of a segmentation data set, and matches them to a trained model's."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ...core.errors import UserError, some
from ...transforms.masks import COLOR, describe_value
from ..decoding.masks import MaskFormat
from ..options import MaskOptions
from ..records import Legend, Source, distinct_names, is_background
from ..survey import Survey
from . import sparse
from .class_files import read_color_map
from .mask_rules import COCO_STUFF_IDS, MaskClasses, are_voc_colors, infer_mask_classes

_ABSENT = -1000  # a model's classes that the data lacks get mask values from here downwards, which no mask holds
PLACEHOLDER_NAME = re.compile(r"\d+|#[0-9a-f]{6}|(LABEL_|class )\d+|background|object")


def must_read_by_color(source: Source, survey: Survey, options: MaskOptions) -> bool:
    """Return whether palette masks, which were surveyed by their indices, must be read by their colours instead."""
    entries = survey.palette_entries
    colors = {color for _, color in entries}
    if source.legend and not options.renumbers and options.label_map != "indices":
        listed = source.legend.colors
        if colors <= set(listed) and not entries.keys() <= set(enumerate(listed)):
            return True  # the legend has all the colours, and in another order than the palettes
    clashes = [(first, second) for first, second in pairwise(sorted(entries)) if first[0] == second[0]]
    if not clashes or options.label_map == "indices" or source.mask_values is not None:
        return False
    places = [f"{describe_value(color)} in {entries[index, color]}" for index, color in clashes[0]]
    conflict = f"The masks' palettes differ: index {clashes[0][0][0]} is {' and '.join(places)}."
    # Indices mean nothing if each mask just counts its colours from 0, or if one colour has several.
    if options.label_map is None and survey.skips_indices and len(colors) == len(entries):
        raise UserError(
            f"{conflict} Give `--label_map indices` if the indices are the classes, or `--label_map compact` if the "
            "colours are."
        )
    source.notices.append(f"{conflict} So they are read by colour. `--label_map indices` reads their indices.")
    return True


def spelling(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip()


@dataclass
class MaskClassFinder:
    """Decides the mask format and class names of surveyed data, and adds its notices to the source."""

    source: Source
    survey: Survey
    options: MaskOptions
    given: Sequence[str] | None  # the user's names for the data's classes

    def find(self, model_names: Sequence[str] | None = None, trained: MaskFormat | None = None) -> MaskClasses:
        """Return the data's own classes, or those of a model that has `model_names` and the `trained` mask format."""
        legend = self.source.legend
        # A model that was trained without the legend has other names, and its classes may be in another order.
        if legend and (model_names is None or set(model_names) & set(legend.names) - {"background"}):
            self._apply_legend(legend)
        if model_names is None:
            classes = self.own_classes()
        else:
            names = distinct_names(model_names)
            classes = MaskClasses(self._match_model(names, trained), names)
        return classes._replace(format=replace(classes.format, sparse=self.options.sparse_labels))

    def check(self, classes: MaskClasses, model_names: Sequence[str] | None, trained: MaskFormat | None) -> None:
        """Refuse masks that do not fit the `classes` or have too few, and point out those that look unfinished."""
        if model_names is None:
            if self.options.sparse_labels:
                sparse.require_two_marked_classes(classes, self.survey)
            if self.source.mask_values is not None and len(self.survey.pixels) < 2:
                raise UserError("The masks hold a single class. Check that the outlines are in the photos' pixels.")
            self._notice_empty_masks(classes)
        self._require_known_values(classes.format)
        if not self.options.sparse_labels and (model_names is None or (trained and trained.sparse)):
            self.source.notices += sparse.sparse_notice(self.source, self.survey, classes.format)
        if self.survey.num_rotated:
            self.source.notices.append(
                f"{self.survey.num_rotated} photos carry an EXIF rotation. They are turned upright, and their masks "
                "are taken to match that. Give `--ignore_exif` if the masks were drawn on the photos as stored."
            )

    def _apply_legend(self, legend: Legend) -> None:
        """Take the colours or the names of a legend, if they account for every value in the masks."""
        options = self.options
        if options.color_map or options.label_map not in (None, "indices"):
            return
        found = set(self.survey.pixels)
        has_indices = options.label_map == "indices" or (self.survey.palette_entries)
        ids = found - {255, options.ignore_index, *self.survey.no_data}
        names = legend.names
        if options.reduce_labels and len(names) > max(ids, default=0):
            names = names[1:]  # the legend names the value 0 too
        names_fit = ids <= set(range(len(names) + (options.reduce_labels or options.sparse_labels))) and len(names) > 1
        if found <= {0, 255}:
            names_fit = len(names) == 2
        colors = {*legend.colors, 0} if options.sparse_labels else set(legend.colors)
        if found <= colors and not has_indices and not options.reduce_labels:
            ignore_index = options.ignore_index
            if ignore_index in legend.colors and ignore_index >= len(names):  # it is a grey level, and not a class id
                ignore_index = legend.colors.index(ignore_index)
            self.options = replace(options, color_map=legend.path, label_map=None, ignore_index=ignore_index)
        elif names_fit:
            self.source.class_names = names
        else:
            values = some(list(map(describe_value, sorted(found))), 12)
            self.source.notices.append(f"{legend.name} is not used, since it does not fit the masks' values: {values}.")
            return
        self.source.notices.append(f"Class names come from {legend.name}.")

    def _notice_empty_masks(self, classes: MaskClasses) -> None:
        """Point out masks that are nearly all one class, as an unfinished or wrongly scaled export leaves them."""
        value, count = self.survey.pixels.most_common(1)[0]
        index = classes.format.class_id(value)
        if index is None or index < 0:
            return
        num_empty = self.survey.uniform_masks[value]
        num_masks = self.survey.uniform_masks.total()
        share = count / self.survey.pixels.total()
        if 2 * num_empty >= num_masks:
            self.source.notices.append(
                f"{num_empty} of {num_masks} photos have no annotation: they are all `{classes.names[index]}`. If they "
                "have not been labelled yet, take them out, or the model learns to miss their objects."
            )
        elif share > 0.999:
            self.source.notices.append(
                f"{share:.2%} of the pixels are `{classes.names[index]}`. Check that the labels fit their photos."
            )

    def _infer_without_no_data(self, options: MaskOptions, names: list[str]) -> MaskClasses:
        notices = self.source.notices
        no_data = sorted(self.survey.no_data - {options.ignore_index})
        if not no_data or options.color_map or options.label_map in ("indices", "threshold"):
            return infer_mask_classes(self.survey, options, names, notices)
        pixels = Counter({value: count for value, count in self.survey.pixels.items() if value not in no_data})
        ids = pixels.keys() - {255, options.ignore_index}
        if len(ids) < 2 and set(no_data) <= {0, 255}:  # GIS programs often tag the background of two-class masks
            notices.append(f"The masks declare {some(no_data)} as no data, but ignoring it would leave one class.")
            return infer_mask_classes(self.survey, options, names, notices)
        notices.append(
            f"The masks declare {some(no_data)} as no data, so it is ignored. `--label_map indices` keeps it."
        )
        starts_at_1 = 0 in no_data and not options.renumbers and len(names) <= max(ids, default=0)
        if starts_at_1:
            options = replace(options, reduce_labels=True)
        mask_format, inferred = infer_mask_classes(replace(self.survey, pixels=pixels), options, names, notices)
        if starts_at_1 and not names:
            inferred = list(map(str, mask_format.class_values))
        return MaskClasses(replace(mask_format, ignored=sorted({*mask_format.ignored, *no_data})), inferred)

    def own_classes(self) -> MaskClasses:
        names = list(self.given or self.source.class_names or ())
        if not self.options.sparse_labels:
            return self._dense_classes(names)
        if self.source.mask_values is None:
            names = sparse.with_unmarked_name(names, self.survey, self.options)
            return sparse.ignoring_zero(self._dense_classes(names))
        # Among shapes, the background is a class only if it is marked.
        classes = self._dense_classes(names)
        has_unmarked_background = is_background((self.source.class_names or [""])[0]) and not self.survey.pixels[0]
        return sparse.ignoring_zero(classes) if has_unmarked_background else classes

    def _dense_classes(self, names: list[str]) -> MaskClasses:
        source = self.source
        options = self.options
        if source.mask_values is not None:
            if not options.renumbers:
                return self._layout_classes()
            if options.reduce_labels and not self.given and is_background(names[0]):
                names = names[1:]
        if source.has_stuff_train_ids and options.label_map == "coco_stuff":
            return MaskClasses(MaskFormat(num_labels=len(COCO_STUFF_IDS)), names or list(map(str, COCO_STUFF_IDS)))
        has_unknown_colors = max(self.survey.pixels, default=0) >= COLOR and not are_voc_colors(self.survey.pixels)
        if self.survey.by_color and has_unknown_colors and not options.renumbers:
            if names:
                raise UserError("The masks are read by colour, so their classes need colours. Give `--color_map FILE`.")
            options = replace(options, label_map="compact")
        mask_format, names = self._infer_without_no_data(options, names)
        return MaskClasses(replace(mask_format, by_color=mask_format.by_color or self.survey.by_color), names)

    def _layout_classes(self) -> MaskClasses:
        """Return the classes that the layout defines. The user's names reorder or extend them, or else rename them."""
        names = list(self.source.class_names or ())
        values = list(self.source.mask_values or ())
        given = list(self.given or names)
        lacks_background = is_background(names[0]) and not any(map(is_background, given))
        if lacks_background and (len(given) == len(names) - 1 or set(names[1:]) < set(given)):
            given.insert(0, names[0])
        if set(names) <= set(given):  # a few labelled photos may not show every class yet
            value_of = dict(zip(names, values, strict=True))
            values = [value_of.get(name, _ABSENT - index) for index, name in enumerate(given)]
        elif len(given) != len(names):
            raise UserError(f"The data has {len(names)} classes ({some(names)}), but {len(given)} names were given.")
        mask_format = MaskFormat(num_labels=len(given), ignored=list(self.source.ignored_values))
        if values != list(range(len(values))):
            mask_format = replace(mask_format, values=values)
        return MaskClasses(mask_format.also_ignoring(self.options.ignore_index), given)

    def _match_model(self, names: list[str], trained: MaskFormat | None) -> MaskFormat:
        """Return the format that gives the model's ids: by name if both sides name their classes, and else in order."""
        declared = list(self.given or self.source.class_names or ())
        if not declared and self.options.color_map not in (None, "voc"):
            declared = read_color_map(str(self.options.color_map))[0]
        data_has_names = not all(map(PLACEHOLDER_NAME.fullmatch, declared))
        model_has_names = not all(map(PLACEHOLDER_NAME.fullmatch, names))
        if data_has_names != model_has_names:
            subject = "The masks name" if model_has_names else "The model names"
            self.source.notices.append(f"{subject} no classes, so the data's are taken to be the model's, in order.")
        is_drawn = self.source.mask_values is not None
        was_sparse = trained is not None and trained.sparse
        is_like_training = trained is not None and was_sparse and self.options.sparse_labels and 0 in trained.ignored
        if (was_sparse or self.options.sparse_labels) and not is_like_training and not is_drawn:
            # The stored values of the one side say nothing about those of the other.
            given = names if model_has_names and not data_has_names else self.given
            return self._renumber(replace(self, given=given).own_classes(), names, was_sparse)
        if is_drawn and data_has_names and not model_has_names and not self.given:
            return replace(self, given=names).match_by_name(names, trained)
        has_same_names = declared[: len(names)] == names and not self.options.renumbers
        if is_drawn or (data_has_names and model_has_names and not has_same_names):
            return self.match_by_name(names, trained)
        return self._match_in_order(names, trained)

    def match_by_name(self, model_names: list[str], trained: MaskFormat | None) -> MaskFormat:
        options = self.options
        if trained and not options.renumbers and self.source.mask_values is None:
            # Repeat the `ignore_index` and `reduce_labels` of training.
            ignore_index = options.ignore_index
            if ignore_index is None:
                end = trained.num_labels + trained.shift
                ignore_index = next((value for value in trained.ignored if value >= end and value != 255), None)
            options = replace(options, ignore_index=ignore_index, reduce_labels=trained.shift == 1, label_map=None)
        own = replace(self, options=options).own_classes()
        mask_format = self._renumber(own, model_names, was_sparse=trained is not None and trained.sparse)
        if trained is None or trained.ignored_class is None or mask_format.threshold:
            return mask_format
        value = mask_format.class_values[trained.ignored_class]
        return replace(mask_format, ignored=sorted({*mask_format.ignored, value}))

    def _renumber(self, own: MaskClasses, model_names: list[str], was_sparse: bool) -> MaskFormat:
        """Return the format that gives each of the data's classes the id of the model's class of that name."""
        by_spelling = {spelling(name): name for name in model_names}
        zero = dict(zip(own.format.class_values, own.names, strict=False)).get(0, "")
        if was_sparse and sparse.is_unmarked_name(zero) and spelling(zero) not in by_spelling:
            self.source.notices.append(f"The model learnt from sparse labels without `{zero}`, so that is not scored.")
            own = sparse.ignoring_zero(own)
        matched = [name if name in model_names else by_spelling.get(spelling(name), name) for name in own.names]
        if matched == model_names:
            return own.format
        occurring = set(map(own.format.class_id, self.survey.pixels))
        unknown = [name for index, name in enumerate(matched) if name not in model_names and index in occurring]
        if unknown or len(set(matched)) < len(matched):
            raise UserError(
                f"The data's classes {some(unknown or own.names)} are not among the model's ({some(model_names)}), so "
                "no score would mean anything. If they are its classes under other names, give `--class_names` with "
                "the model's name for each of the data's classes, in the data's order."
            )
        stored = [0, 255] if own.format.threshold else own.format.class_values
        value_of = dict(zip(matched, stored, strict=True))
        values = [value_of.get(name, _ABSENT - index) for index, name in enumerate(model_names)]
        return replace(own.format, num_labels=len(values), values=values, shift=0, threshold=False)

    def _match_in_order(self, names: list[str], trained: MaskFormat | None) -> MaskFormat:
        is_compact = self.options.label_map == "compact"
        if trained:
            if self.source.has_stuff_train_ids and trained.values == COCO_STUFF_IDS:
                return MaskFormat(num_labels=len(names))
            # Renumbering only the values that this split holds would shift the ids, if it lacks a class.
            has_trained_values = trained.values and set(self.survey.pixels) <= {*trained.values, *trained.ignored}
            if not self.options.renumbers or (is_compact and has_trained_values):
                self._require_same_encoding(trained)
                return trained.also_ignoring(self.options.ignore_index)
        mask_format = replace(self, given=names).own_classes().format
        if is_compact:
            values = map(describe_value, mask_format.class_values)
            pairs = [f"{value} is {name}" for value, name in zip(values, names, strict=False)]
            self.source.notices.append(f"The masks' values are matched to the model's classes in order: {some(pairs)}.")
        return mask_format

    def _require_same_encoding(self, trained: MaskFormat) -> None:
        """Refuse masks that the trained format would misread. Two-class masks store the object as 1 or as 255."""
        found = set(self.survey.pixels)
        if self.survey.by_color and not trained.by_color:
            raise UserError("The model trained on class ids, not colours. Give `--color_map` or `--label_map indices`.")
        if trained.threshold and max(found, default=0) == 1:
            raise UserError("The model trained on 0 and 255, but the masks hold 0 and 1. Give `--label_map compact`.")
        if not trained.threshold and trained.num_labels == 2 and not trained.values and found == {0, 255}:
            raise UserError("The model trained on 0 and 1, but the masks hold 0 and 255. Give `--label_map threshold`.")

    def _require_known_values(self, mask_format: MaskFormat) -> None:
        outside = sorted(value for value in self.survey.first_file if mask_format.class_id(value) is None)
        if not outside:
            return
        value, *others = outside
        message = f"{self.survey.first_file[value]} holds {describe_value(value)}, which is outside the "
        message += f"{mask_format.num_labels} classes."
        if others:
            message += f" So are {some(list(map(describe_value, others)))}."
        if mask_format.by_color:
            raise UserError(f"{message} Add it to the colour map; `--ignore_index` with its class id then ignores it.")
        message += f" Give `--ignore_index {value}` if it marks unlabelled pixels, or more `--class_names`."
        if outside == [mask_format.num_labels] and not mask_format.shift:
            message += " If 0 means unlabelled and classes start at 1, give `--reduce_labels`."
        raise UserError(message)
