"""The k-NN and linear protocols, which classify images from a model's frozen pooled vectors."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from ...backbones.hooks import HookedModel
from ...backbones.loading import ModelSource, open_backbone
from ...core.devices import precision
from ...core.progress import progress
from ...data.inputs import Images
from ...data.labels import Trained
from ...data.loading import load_labelled
from ...data.options import DataOptions, MaskOptions, require_no_mask_options
from ...data.rows import Rows
from ...metrics.intervals import hit_counts
from ...metrics.scorer import Accuracy
from ...transforms.photos import Intensity
from .options import EvaluationOptions
from .scored import Scored

KNN_NEIGHBOURS = 20
KNN_TEMPERATURE = 0.07
LINEAR_C = 0.1
_ABSENT_LOGIT = -100.0  # of a class without training images
_QUERIES_AT_ONCE = 256

Features = tuple[Tensor, Tensor]  # (images, width) vectors and (images,) labels


def nearest(memory: Tensor, queries: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the cosines and indices of each query's `count` nearest rows of `memory`. Both hold unit vectors."""
    with torch.autocast(memory.device.type, enabled=False):
        found = [(part @ memory.T).topk(min(count, len(memory))) for part in queries.split(_QUERIES_AT_ONCE)]
    return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])


def knn_scores(train: Features, features: Tensor, num_labels: int) -> Tensor:
    """Return class votes by DINO's k-NN (arXiv 2104.14294): the 20 nearest images vote with exp(cos / 0.07)."""
    cosines, indices = nearest(F.normalize(train[0]), F.normalize(features), KNN_NEIGHBOURS)
    return torch.zeros(len(features), num_labels).scatter_add_(1, train[1][indices], (cosines / KNN_TEMPERATURE).exp())


def fit_linear(train: Features, num_labels: int) -> tuple[Tensor, Tensor]:
    """Fit a logistic regression on standardised features, and return its weight and bias for the raw ones."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    vectors, labels = train
    weight = torch.zeros(num_labels, vectors.shape[1])
    bias = torch.full((num_labels,), _ABSENT_LOGIT)
    bias[labels] = 0
    if len(labels.unique()) == 1:
        return weight, bias
    scaler = StandardScaler()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        probe = LogisticRegression(C=LINEAR_C, max_iter=1000).fit(scaler.fit_transform(vectors.numpy()), labels.numpy())
    scored = probe.classes_[-len(probe.coef_) :]  # of two classes, the first has a logit of 0
    weight[scored] = torch.from_numpy(probe.coef_ / scaler.scale_).float()
    bias[scored] = torch.from_numpy(probe.intercept_ - probe.coef_ @ (scaler.mean_ / scaler.scale_)).float()
    return weight, bias


def linear_scores(train: Features, features: Tensor, num_labels: int) -> Tensor:
    """Return class probabilities from a logistic regression on standardised features."""
    return F.linear(features, *fit_linear(train, num_labels)).softmax(1)


def score_knn(source: ModelSource, data: DataOptions, masks: MaskOptions, options: EvaluationOptions) -> Scored:
    require_no_mask_options(masks, "the knn protocol")
    settings = {"protocol": "knn", "neighbours": KNN_NEIGHBOURS, "temperature": KNN_TEMPERATURE}
    return _score(knn_scores, settings, source, data, options)


def score_linear(source: ModelSource, data: DataOptions, masks: MaskOptions, options: EvaluationOptions) -> Scored:
    require_no_mask_options(masks, "the linear protocol")
    return _score(linear_scores, {"protocol": "linear", "inverse_regularization": LINEAR_C}, source, data, options)


def _score(
    classify: Callable[[Features, Tensor, int], Tensor],
    settings: dict[str, object],
    source: ModelSource,
    data: DataOptions,
    options: EvaluationOptions,
) -> Scored:
    pretrained, backbone = open_backbone(source, device=options.device)
    loaded = load_labelled(data, trained=Trained(intensity=Intensity.of(pretrained.stored_processor)))
    model = HookedModel(backbone, [])
    processor = pretrained.batch_processor(options.input_size)

    def extract(rows: Rows) -> Features:
        vectors = []
        labels = []
        for batch in Images(iter(progress(rows, "Extracting features"))).batches(processor, options.batch_size):
            with precision(backbone.encoder, options.bf16):
                pooled = model(batch.pixel_values)
            vectors.append(pooled.float().cpu().clone())  # A view of CLS would keep all the tokens in memory.
            labels += batch.labels
        return torch.cat(vectors), torch.tensor(labels)

    train = extract(loaded.rows["train"])
    features, labels = extract(loaded.rows["eval"])
    accuracy = Accuracy()
    hits = accuracy.add(classify(train, features, len(loaded.class_names)), labels)
    sizes = {"samples": len(labels), "train_samples": len(train[1]), "split": loaded.eval_name}
    return Scored.with_interval(accuracy.compute() | sizes | settings, "accuracy", hit_counts(hits))
