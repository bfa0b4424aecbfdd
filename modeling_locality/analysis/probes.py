"""Tests what outlier tokens hold, with the three probes of "Vision Transformers Need Registers" (arXiv 2309.16588)."""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..backbones.backbone import Backbone
from ..backbones.hooks import Hook, HookedModel
from ..data.inputs import Batch
from ..metrics.layout import TokenLayout
from ..metrics.tokens import OutlierRule, token_norms

MIN_OUTLIERS = 100
MIN_IMAGES = 8
MIN_LABELLED_IMAGES = 40
MAX_OUTLIERS = 20_000
MAX_OUTLIERS_PER_IMAGE = 16


class ProbeResults(TypedDict, total=False):
    """Each probe's score by kind of token: `normal`, `outlier` and, for the class, `cls`."""

    layer: int
    num_outliers: int
    num_images: int
    neighbour_cosine: dict[str, float]
    position_accuracy: dict[str, float]
    position_accuracy_by_guessing: dict[str, float]
    pixel_error: dict[str, float]
    pixel_error_by_guessing: dict[str, float]
    class_accuracy: dict[str, float]
    notes: list[str]


class _Tokens(NamedTuple):
    images: np.ndarray  # the index of each token's image
    states: np.ndarray
    pixels: np.ndarray
    cosines: np.ndarray
    positions: np.ndarray


def neighbour_cosine(embeddings: Tensor) -> Tensor:
    """Return each patch's mean cosine with its up to 4 neighbours, for (images, width, rows, columns) embeddings."""
    unit = F.normalize(embeddings.float(), dim=1)

    def sum_neighbours(maps: Tensor) -> Tensor:
        padded = F.pad(maps, (1, 1, 1, 1))
        return padded[..., :-2, 1:-1] + padded[..., 2:, 1:-1] + padded[..., 1:-1, :-2] + padded[..., 1:-1, 2:]

    return (unit * sum_neighbours(unit)).sum(1) / sum_neighbours(torch.ones_like(unit[:, 0])).clamp_min(1)


class _TokenHook(Hook):
    """Collects some of each image's outliers in one layer, and equally many normal patches."""

    batch: Batch

    def __init__(self, layer: int, rule: OutlierRule) -> None:
        self.layer = layer
        self.rule = rule
        self.rng = np.random.default_rng(0)
        self.tokens: dict[str, list[_Tokens]] = {"normal": [], "outlier": []}
        self.cls: list[np.ndarray] = []
        self.labels: list[int | None] = []
        self.count = 0

    def on_patches(self, embeddings: Tensor) -> None:
        self._cosines = neighbour_cosine(embeddings).cpu()

    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        if layer != self.layer:
            return
        states = hidden_states.float().cpu()
        patches = states[:, layout.num_prefix :]
        cosines = F.adaptive_avg_pool2d(self._cosines, layout.grid).flatten(1)  # Swin's grid has shrunk by now.
        inputs = self.batch.pixel_values.float().cpu()
        height, width = np.multiply(layout.grid, layout.patch_size).tolist()
        inputs = F.pad(inputs, (0, width - inputs.shape[3], 0, height - inputs.shape[2]))
        pixels = F.unfold(inputs, layout.patch_size, stride=layout.patch_size).mT
        for image, is_outlier in enumerate(self.rule(token_norms(patches)).numpy()):
            count = min(is_outlier.sum(), (~is_outlier).sum(), MAX_OUTLIERS_PER_IMAGE)
            if not count:
                continue
            for kind, members in (("normal", ~is_outlier), ("outlier", is_outlier)):
                chosen = self.rng.choice(np.flatnonzero(members), count, replace=False)
                values = [tensor[image, chosen].numpy() for tensor in (patches, pixels, cosines)]
                self.tokens[kind].append(_Tokens._make([np.full(count, len(self.labels)), *values, chosen]))
            if layout.has_cls:
                self.cls.append(states[image, 0].numpy().copy())
            self.labels.append(self.batch.labels[image])
            self.count += int(count)


def _probe(estimator: Any, states: np.ndarray, targets: np.ndarray, is_test: np.ndarray) -> float:
    """Fit on unit-length tokens. Return the test tokens' accuracy for class targets, or their mean L2 error."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import Normalizer, StandardScaler

    known = targets[~is_test]
    wanted = targets[is_test]
    if targets.ndim == 1 and (known == known[0]).all():  # scikit-learn refuses to fit a single class.
        return float((wanted == known[0]).mean())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        fitted = make_pipeline(Normalizer(), StandardScaler(), estimator).fit(states[~is_test], known)
    predicted = fitted.predict(states[is_test]).reshape(wanted.shape)
    return float(np.mean(predicted == wanted if targets.ndim == 1 else np.linalg.norm(predicted - wanted, axis=1)))


def probe_outliers(backbone: Backbone, batches: Iterable[Batch], layer: int, rule: OutlierRule) -> ProbeResults:
    """Compare the outlier tokens after `layer` with normal ones. A quarter of the images are held out for scoring."""
    from sklearn.dummy import DummyClassifier, DummyRegressor  # scikit-learn is slow to import.
    from sklearn.linear_model import LogisticRegression, RidgeCV

    hook = _TokenHook(layer, rule)
    model = HookedModel(backbone, [hook])
    for batch in batches:
        hook.batch = batch
        model(batch.pixel_values)
        if hook.count >= MAX_OUTLIERS:
            break
    num_images = len(hook.labels)
    result = ProbeResults(layer=layer, num_outliers=hook.count, num_images=num_images)
    if hook.count < MIN_OUTLIERS or num_images < MIN_IMAGES:
        note = f"There are too few outliers to judge what they hold: {hook.count} in {num_images} images, where"
        result["notes"] = [f"{note} the probes need {MIN_OUTLIERS} in {MIN_IMAGES}."]
        return result

    is_test = np.random.default_rng(0).permutation(num_images) < num_images // 4
    kinds = {}
    for kind, parts in hook.tokens.items():
        kinds[kind] = _Tokens(*map(np.concatenate, zip(*parts, strict=True)))

    def scores(estimator: Any, target: str) -> dict[str, float]:
        by_kind = {}
        for kind, tokens in kinds.items():
            by_kind[kind] = _probe(estimator, tokens.states, getattr(tokens, target), is_test[tokens.images])
        return by_kind

    classifier = LogisticRegression(max_iter=200)
    cosine = result["neighbour_cosine"] = {kind: float(tokens.cosines.mean()) for kind, tokens in kinds.items()}
    # Outliers favour a few places and flat patches, so each score comes with that of a guess that ignores the token.
    result["position_accuracy"] = scores(classifier, "positions")
    result["position_accuracy_by_guessing"] = scores(DummyClassifier(), "positions")
    result["pixel_error"] = scores(RidgeCV(np.logspace(0, 5, 6)), "pixels")
    result["pixel_error_by_guessing"] = scores(DummyRegressor(), "pixels")
    degree = "more" if cosine["outlier"] > cosine["normal"] else "less"
    notes = result["notes"] = [
        f"Outliers sit on patches that resemble their neighbours {degree} than others do (cosine "
        f"{cosine['outlier']:.2f} against {cosine['normal']:.2f})."
    ]
    if None in hook.labels:
        notes.append("The class probe needs labelled data.")
    elif num_images < MIN_LABELLED_IMAGES:
        notes.append(f"The class probe needs {MIN_LABELLED_IMAGES} images with outliers; there are {num_images}.")
    else:
        one_per_image = {"cls": hook.cls} if hook.cls else {}
        for kind, parts in hook.tokens.items():
            one_per_image[kind] = [part.states[0] for part in parts]
        result["class_accuracy"] = {}
        for kind, states in one_per_image.items():
            result["class_accuracy"][kind] = _probe(classifier, np.stack(states), np.array(hook.labels), is_test)
    return result
