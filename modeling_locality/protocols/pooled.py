"""k-NN and linear scores of a model's frozen pooled features."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ..backbones.loading import ModelSource, open_backbone
from ..core.devices import precision
from ..core.progress import progress
from ..data.decoding.photos import Intensity
from ..data.inputs import Images
from ..data.loading import Trained, load_labelled
from ..data.options import DataOptions, MaskOptions, require_no_mask_options
from ..data.rows import Rows
from ..features.observer import Observer
from ..metrics.accuracy import Accuracy
from ..metrics.intervals import hit_counts
from ..models import LocalityImageProcessor
from .neighbours import KNN_NEIGHBOURS, KNN_TEMPERATURE, Features, knn_scores
from .options import EvaluationOptions
from .scored import Scored

LINEAR_C = 0.1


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


def pooled_features(
    observer: Observer, rows: Rows, processor: Callable[[], LocalityImageProcessor], batch_size: int
) -> Features:
    features, labels = [], []
    for batch in Images(iter(progress(rows, "Extracting features"))).batches(processor, batch_size):
        features.append(observer(batch.pixel_values).float().cpu().clone())  # a view would keep all tokens alive
        labels += batch.labels
    return torch.cat(features), torch.tensor(labels)


def score_features(
    protocol: str, source: ModelSource, data: DataOptions, masks: MaskOptions, options: EvaluationOptions
) -> Scored:
    require_no_mask_options(masks, f"the {protocol} protocol")
    pretrained, backbone = open_backbone(source, device=options.device)
    loaded = load_labelled(data, trained=Trained(intensity=Intensity.of(pretrained.stored_processor)))
    observer, processor = Observer(backbone, []), pretrained.batch_processor(options.input_size)
    with precision(backbone.encoder, options.bf16):
        train, test = (
            pooled_features(observer, loaded.rows[key], processor, options.batch_size) for key in ("train", "eval")
        )
    classify, settings = {
        "knn": (knn_scores, {"neighbours": KNN_NEIGHBOURS, "temperature": KNN_TEMPERATURE}),
        "linear": (linear_scores, {"inverse_regularization": LINEAR_C}),
    }[protocol]
    accuracy = Accuracy()
    scores = classify(train, test[0], len(loaded.class_names))
    hits = accuracy.add(scores, test[1])
    counts = {"samples": len(test[1]), "train_samples": len(train[1]), "split": loaded.eval_name}
    record = accuracy.compute() | counts | {"protocol": protocol} | settings
    return Scored.with_interval(record, "accuracy", hit_counts(hits))
