"""Fits a classifier with the patch head to the frozen backbone's features.

All that has a closed or a convex solution is fitted before the first step: the features' scale, the saliency and the
photo's logits. The steps then train the patches' logits, on patch labels that `novelty.py` works out.
"""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...analysis.protocols.pooled import fit_linear
from ...core.errors import UserError
from ...core.progress import progress, read_ahead
from ...core.spool import Spooled
from ...models import IGNORE, LocalityImageProcessor
from ..stages import Views
from .novelty import Novelty

logger = logging.getLogger(__name__)

# A patch shows its photo's class above the first novelty, and nothing below the second. The rest are ignored.
_SHOWS_CLASS = 0.7
_SHOWS_NOTHING = 0.3
_NEVER = -20.0  # the patch logit of the class without a defect, whose map stays black
_PHOTOS_PER_CLASS = (8, 32)  # the least and the most that get patch labels
_LABELLED_PHOTOS = 1000  # about this many in all
_MEMORY_BYTES = 2**30
_SALIENT_WEIGHT = 5
_RIDGE = 0.3
_SALIENCY_SCALE = 10
_NUM_FOLDS = 4
_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)  # that the salient patches may have in a photo's logits


@dataclass
class PatchViews(Views):
    """Holds some photos of each class with their features and their patch labels."""

    processor: LocalityImageProcessor

    def fit(self, normal_class: int | str | None, deadline: float = math.inf) -> None:
        """Run the backbone on the photos, label the patches, and fit all of the head but its patch logits.

        Args:
            normal_class: The id of the class without a defect, None if there is none, or `auto`.
            deadline: The photos that have not been read at this `time.monotonic` are left out.
        """
        self.head = self.model.patch_head
        self.clear()
        order, num_labelled = self._order()
        features = self._features(order, deadline)
        labels = []
        for maps, label in islice(features, num_labelled):
            self._photos.append(maps, sum(each.nbytes for each in maps))
            labels.append(label)
        with torch.no_grad():
            self._fit_scale()
            self._label_patches(labels, normal_class)
            self._fit_saliency()
            vectors = [self._vectors(maps) for maps in self._photos]
            for maps, label in features:  # the other photos leave only two vectors each
                vectors.append(self._vectors(maps))
                labels.append(label)
            pooled, salient = map(torch.cat, zip(*vectors, strict=True))
            self._fit_logits(pooled, salient, torch.tensor(labels))
        self._num_used = len(labels)
        self.model.requires_grad_(False)
        self.head.patch_classifier.requires_grad_(True)

    def _order(self) -> tuple[list[int], int]:
        """Return the photos in an order in which the classes take turns, and how many of the first get patch labels."""
        shuffled = np.random.default_rng(self.args.seed).permutation(len(self.rows)).tolist()
        counts: Counter[str | None] = Counter()
        turns = {}
        for index in shuffled:
            label = self.rows.records[index].label
            counts[label] += 1
            turns[index] = counts[label]
        if len(counts) < 2:
            raise UserError("The patch head learns where classes differ, so it needs training photos of two classes.")
        per_class = np.clip(_LABELLED_PHOTOS // len(counts), *_PHOTOS_PER_CLASS)
        return sorted(turns, key=turns.__getitem__), int(sum(turn <= per_class for turn in turns.values()))

    def _features(self, order: list[int], deadline: float) -> Iterator[tuple[list[Tensor], int]]:
        rows = read_ahead(self.rows[index] for index in order)
        for count, row in enumerate(progress(rows, "Running the backbone", len(order))):
            if time.monotonic() > deadline and count >= 2 * self.model.config.num_labels:
                return
            yield self.cache(self.processor(row["image"], return_tensors="pt").pixel_values), row["label"]

    def _patches(self, maps: list[Tensor]) -> Tensor:
        """Return one photo's standardised (patches, blocks * width) features."""
        return self.head.standardize(self.feature_maps(maps[:-1]))[0].float()

    def _fit_scale(self) -> None:
        self.head.mean.zero_()
        self.head.std.fill_(1)
        mean = sum(self._patches(maps).mean(0) for maps in self._photos) / len(self._photos)
        self.head.mean.copy_(mean)
        variance = sum(self._patches(maps).square().mean(0) for maps in self._photos) / len(self._photos)
        self.head.std.copy_((variance + 1e-6) ** 0.5)

    def _label_patches(self, labels: list[int], normal_class: int | str | None) -> None:
        photos = defaultdict(list)
        for index, label in enumerate(labels):
            photos[label].append(index)

        def by_block(index: int) -> Tensor:
            *blocks, _ = maps = self._photos[index]
            return torch.stack(self._patches(maps).chunk(len(blocks), dim=1))

        config = self.model.config
        novelty = Novelty(photos, by_block)
        if isinstance(normal_class, str):
            normal_class = novelty.find_normal_class()
            found = "No class" if normal_class is None else f"The class “{config.id2label[normal_class]}”"
            logger.info(f"{found} looks like photos without a defect. If that is wrong, give `--normal_class`.")
        if normal_class is not None:
            self.head.patch_classifier.bias[normal_class] = _NEVER
        self._patch_labels = torch.full((len(labels), *self._photos[0][0].shape[1:3]), IGNORE)
        for label in sorted(photos):
            for index in photos[label]:
                values = novelty.of(index, label, normal_class).cpu().view_as(self._patch_labels[index])
                self._patch_labels[index][values > _SHOWS_CLASS] = label
                self._patch_labels[index][values < _SHOWS_NOTHING] = config.num_labels

    def _fit_saliency(self) -> None:
        """Fit a ridge regression that tells the patches that show any class from those that show nothing."""
        products: Any = 0
        moments: Any = 0
        for maps, labels in zip(self._photos, self._patch_labels.flatten(1).to(self.model.device), strict=True):
            inputs = F.pad(self._patches(maps), (0, 1), value=1)
            shows_nothing = labels == self.model.config.num_labels
            shows_class = (labels != IGNORE) & ~shows_nothing
            weighted = inputs.T * (shows_nothing + _SALIENT_WEIGHT * shows_class) / self._patch_labels.numel()
            products += weighted @ inputs
            moments += weighted @ shows_class.float()
        products.diagonal().add_(_RIDGE)
        self.head.saliency.weight.copy_(_SALIENCY_SCALE * torch.linalg.solve(products, moments)[:-1])

    def _vectors(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return one photo's pooled vector, and the mean of its salient patches."""
        return maps[-1].flatten(1).float(), self.head.pool(self._patches(maps)[None]).cpu()

    def _fit_logits(self, pooled: Tensor, salient: Tensor, labels: Tensor) -> None:
        """Fit a linear probe to each kind of vector, and mix their logits in the ratio that cross-validates best."""
        num_labels = self.model.config.num_labels
        folds = labels.argsort(stable=True).argsort() % _NUM_FOLDS  # each class is spread evenly over them
        held_out = torch.zeros(2, len(labels), num_labels)
        for fold in folds.unique():
            is_out = folds == fold
            for logits, vectors in zip(held_out, (pooled, salient), strict=True):
                probe = fit_linear((vectors[~is_out], labels[~is_out]), num_labels)
                logits[is_out] = F.linear(vectors[is_out], *probe)
        losses = {share: float(F.cross_entropy(held_out[0].lerp(held_out[1], share), labels)) for share in _SHARES}
        share = min(losses, key=losses.__getitem__)
        logger.info(f"The salient patches decide {share:.0%} of a photo's logits, and its pooled vector the rest.")
        layers = (self.model.classifier, self.head.classifier)
        for layer, vectors, part in zip(layers, (pooled, salient), (1 - share, share), strict=True):
            weight, bias = fit_linear((vectors, labels), num_labels)
            layer.weight.copy_(part * weight)
            layer.bias.copy_(part * bias)

    def num_photos_at(self, step: int) -> int:
        return self._num_used

    def head_batch(self, rng: np.random.Generator) -> dict[str, Any]:
        chosen = rng.integers(len(self._photos), size=self.args.train_batch_size).tolist()
        by_block = zip(*(self._photos[index] for index in chosen), strict=True)
        maps = self.feature_maps([torch.cat(each) for each in by_block])
        return {"pixel_values": torch.empty(len(chosen), 0), "feature_maps": maps, "labels": self._patch_labels[chosen]}

    def clear(self) -> None:
        self._photos: Spooled[list[Tensor]] = Spooled(memory_bytes=_MEMORY_BYTES)
