"""What outlier tokens hold, by the three tests of "Vision Transformers Need Registers" (arXiv 2309.16588)."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from torch import Tensor
from torch.nn import functional as F

from ..backbones.backbone import Backbone
from ..backbones.hooks import Hook, HookedModel
from ..data.inputs import Batch
from ..metrics.layout import TokenLayout
from ..metrics.tokens import OutlierRule, token_norms

MIN_OUTLIERS, MIN_IMAGES, MIN_LABELLED_IMAGES = 100, 8, 40
MAX_TOKENS, MAX_PER_IMAGE = 20_000, 16  # of each kind


def neighbour_cosine(embeddings: Tensor) -> Tensor:
    """(images, width, rows, columns) -> each patch's mean cosine with those of its 4 neighbours that exist."""
    unit = F.normalize(embeddings.float(), dim=1)

    def around(maps: Tensor) -> Tensor:
        padded = F.pad(maps, (1, 1, 1, 1))
        return padded[..., :-2, 1:-1] + padded[..., 2:, 1:-1] + padded[..., 1:-1, :-2] + padded[..., 1:-1, 2:]

    return (unit * around(unit)).sum(1) / around(torch.ones_like(unit[:, 0])).clamp_min(1)


class _Collector(Hook):
    """From each image, some of its outliers and equally many normal patches."""

    def __init__(self, layer: int, rule: OutlierRule) -> None:
        self.layer, self.rule = layer, rule
        self.rng = np.random.default_rng(0)
        self.tokens: dict[str, dict[str, list[np.ndarray]]] = {
            "normal": defaultdict(list),
            "outlier": defaultdict(list),
        }
        self.cls: list[np.ndarray] = []
        self.labels: list[int | None] = []
        self.count = 0
        self.batch: Batch

    def on_patches(self, embeddings: Tensor) -> None:
        self._cosines = neighbour_cosine(embeddings).cpu()

    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        if layer != self.layer:
            return
        states = hidden_states.float().cpu()
        patches = states[:, layout.num_prefix :]
        cosines = F.adaptive_avg_pool2d(self._cosines, layout.grid).flatten(1)  # Swin's grid has shrunk by now
        (rows, columns), (height, width) = layout.grid, layout.patch_size
        inputs = self.batch.pixel_values.float().cpu()
        inputs = F.pad(inputs, (0, columns * width - inputs.shape[3], 0, rows * height - inputs.shape[2]))
        pixels = F.unfold(inputs, layout.patch_size, stride=layout.patch_size).mT
        for image, is_outlier in enumerate(self.rule(token_norms(patches)).numpy()):
            count = min(is_outlier.sum(), (~is_outlier).sum(), MAX_PER_IMAGE)
            if not count:
                continue
            for kind, members in (("normal", ~is_outlier), ("outlier", is_outlier)):
                chosen = self.rng.choice(np.flatnonzero(members), count, replace=False)
                for name, values in (("state", patches), ("pixels", pixels), ("cosine", cosines)):
                    self.tokens[kind][name].append(values[image, chosen].numpy())
                self.tokens[kind]["position"].append(chosen)
            if layout.has_cls:
                self.cls.append(states[image, 0].numpy().copy())
            self.labels.append(self.batch.labels[image])
            self.count += int(count)


def _held_out(
    model: BaseEstimator, features: list, targets: list, is_test: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit on some images' tokens; return predictions and targets for the others'. Norms are removed first."""

    def part(values: list, chosen: np.ndarray) -> np.ndarray:
        return np.concatenate([values[index] for index in np.flatnonzero(chosen)])

    known, wanted = part(targets, ~is_test), part(targets, is_test)
    if known.ndim == 1 and len(set(known.tolist())) == 1:
        return np.full_like(wanted, known[0]), wanted
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        fitted = make_pipeline(Normalizer(), StandardScaler(), model).fit(part(features, ~is_test), known)
    return fitted.predict(part(features, is_test)), wanted


def _accuracy(model: BaseEstimator, features: list, targets: list, is_test: np.ndarray) -> float:
    return float(np.equal(*_held_out(model, features, targets, is_test)).mean())


def _pixel_error(model: BaseEstimator, features: list, targets: list, is_test: np.ndarray) -> float:
    predicted, wanted = _held_out(model, features, targets, is_test)
    return float(np.linalg.norm(predicted.reshape(wanted.shape) - wanted, axis=1).mean())


def probe_outliers(backbone: Backbone, batches: Iterable[Batch], layer: int, rule: OutlierRule) -> dict[str, Any]:
    """Each test's score for normal and outlier tokens after `layer`, and notes in plain words."""
    collector = _Collector(layer, rule)
    observer = HookedModel(backbone, [collector])
    for batch in batches:
        collector.batch = batch
        observer(batch.pixel_values)
        if collector.count >= MAX_TOKENS:
            break
    images, tokens = len(collector.labels), collector.tokens
    result: dict[str, Any] = {"layer": layer, "num_outliers": collector.count, "num_images": images}
    if collector.count < MIN_OUTLIERS or images < MIN_IMAGES:
        note = f"There are too few outliers to judge what they hold: {collector.count} in {images} images, where"
        return result | {"notes": [f"{note} the probes need {MIN_OUTLIERS} in {MIN_IMAGES}."]}

    is_test = np.random.default_rng(0).permutation(images) < images // 4
    result["neighbour_cosine"] = {kind: float(np.concatenate(t["cosine"]).mean()) for kind, t in tokens.items()}
    classifier = LogisticRegression(max_iter=200)
    # Outliers favour a few places and flat patches, which makes theirs easier to guess without reading the token.
    for name, score, model, target in (
        ("position_accuracy", _accuracy, classifier, "position"),
        ("position_accuracy_by_guessing", _accuracy, DummyClassifier(), "position"),
        ("pixel_error", _pixel_error, RidgeCV(np.logspace(0, 5, 6)), "pixels"),
        ("pixel_error_by_guessing", _pixel_error, DummyRegressor(), "pixels"),
    ):
        result[name] = {kind: score(model, t["state"], t[target], is_test) for kind, t in tokens.items()}
    cosine = result["neighbour_cosine"]
    degree = "more" if cosine["outlier"] > cosine["normal"] else "less"
    notes = [
        f"Outliers sit on patches that resemble their neighbours {degree}"
        f" than others do (cosine {cosine['outlier']:.2f} against {cosine['normal']:.2f})."
    ]
    if None in collector.labels:
        notes.append("The class probe needs labelled data.")
    elif images < MIN_LABELLED_IMAGES:
        notes.append(f"The class probe needs {MIN_LABELLED_IMAGES} images with outliers; there are {images}.")
    else:
        one_each = {kind: [states[:1] for states in t["state"]] for kind, t in tokens.items()}
        one_each |= {"cls": [state[None] for state in collector.cls]} if collector.cls else {}
        labels = [np.array([label]) for label in collector.labels]
        result["class_accuracy"] = {
            kind: _accuracy(classifier, states, labels, is_test) for kind, states in one_each.items()
        }
    return result | {"notes": notes}
