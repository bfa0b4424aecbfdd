"""k-NN and linear scores of a model's frozen pooled features."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..analysis.analyzer import batch_processor, open_subject
from ..analysis.inputs import Images
from ..analysis.observer import Observer
from ..conversion.pretrained import ModelSource
from ..data.loading import load_labelled
from ..data.options import DataOptions, MaskOptions
from ..inference.devices import precision
from ..inference.iteration import progress
from ..metrics.scores import Accuracy
from .options import EvaluationOptions

NEIGHBOURS, TEMPERATURE = 20, 0.07
LINEAR_C = 0.1
_QUERIES_AT_ONCE = 256

Features = tuple[Tensor, Tensor]  # (images, width) and (images,) labels


def nearest(memory: Tensor, queries: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The cosines and indices of each query's nearest rows of `memory`. Both hold unit vectors."""
    with torch.autocast(memory.device.type, enabled=False):
        found = [(part @ memory.T).topk(min(count, len(memory))) for part in queries.split(_QUERIES_AT_ONCE)]
    return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])


def knn_scores(train: Features, features: Tensor, num_labels: int) -> Tensor:
    """DINO's k-NN (arXiv 2104.14294): the 20 nearest by cosine vote with weights exp(cos / 0.07)."""
    cosines, indices = nearest(F.normalize(train[0]), F.normalize(features), NEIGHBOURS)
    return torch.zeros(len(features), num_labels).scatter_add_(1, train[1][indices], (cosines / TEMPERATURE).exp())


def linear_scores(train: Features, features: Tensor, num_labels: int) -> Tensor:
    """Logistic regression on standardised features."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    probe = make_pipeline(StandardScaler(), LogisticRegression(C=LINEAR_C, max_iter=1000))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        probe.fit(train[0].numpy(), train[1].numpy())
    scores = torch.zeros(len(features), num_labels)
    scores[:, probe.classes_] = torch.from_numpy(probe.predict_proba(features.numpy())).float()
    return scores


def pooled_features(observer: Observer, rows: Any, processor: Callable[[], Any], batch_size: int) -> Features:
    features, labels = [], []
    for batch in Images(iter(progress(rows, "Extracting features"))).batches(processor, batch_size):
        features.append(observer(batch.pixel_values).float().cpu().clone())  # a view would keep all tokens alive
        labels += batch.labels
    return torch.cat(features), torch.tensor(labels)


def score_features(
    protocol: str, source: ModelSource, data: DataOptions, masks: MaskOptions, options: EvaluationOptions
) -> dict[str, Any]:
    pretrained, subject = open_subject(source, device=options.device)
    loaded = load_labelled(data)
    observer, processor = Observer(subject, []), batch_processor(pretrained, options.input_size)
    with precision(subject.encoder, options.bf16):
        train, test = (
            pooled_features(observer, loaded.rows[key], processor, options.batch_size) for key in ("train", "eval")
        )
    classify, settings = {
        "knn": (knn_scores, {"neighbours": NEIGHBOURS, "temperature": TEMPERATURE}),
        "linear": (linear_scores, {"inverse_regularization": LINEAR_C}),
    }[protocol]
    accuracy = Accuracy()
    accuracy.add(classify(train, test[0], len(loaded.class_names)), test[1])
    counts = {"samples": len(test[1]), "train_samples": len(train[1]), "split": loaded.eval_name}
    return accuracy.compute() | counts | {"protocol": protocol} | settings
