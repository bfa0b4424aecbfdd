"""`analyze`: stream images through a model, and measure where it looks."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from tqdm.auto import tqdm

from ..conversion.preprocessing import at_size, with_fixed_size
from ..conversion.pretrained import ModelSource, Pretrained, load_pretrained
from ..data.collation import checked_size
from ..errors import UserError
from ..inference.devices import choose_device
from ..metrics.locality import LocalityAccumulator
from ..metrics.tokens import OutlierRule
from ..storage import read_record
from .inputs import find_images
from .observer import Observer
from .recorders import GaussianRecorder, MetricsRecorder, NormRecorder, SampleRecorder
from .result import HISTORY_FILE, AnalysisResult
from .subjects import Subject, find_subject

NUM_SAMPLES = 3


def open_subject(
    model: ModelSource, image_processor: Any = None, device: str | None = None
) -> tuple[Pretrained, Subject]:
    """A model given as an object stays on its device."""
    pretrained = load_pretrained(model, image_processor)
    subject = find_subject(pretrained.model)
    if not isinstance(model, nn.Module):
        subject.encoder.to(choose_device(device))
    return pretrained, subject


def batch_processor(pretrained: Pretrained, image_size: int | Sequence[int] | None = None) -> Callable[[], Any]:
    """The processor that gives every image one size. It is made on first use, as `pixel_values` need none."""

    @cache
    def processor() -> Any:
        if image_size is not None:
            return at_size(pretrained.processor, checked_size("image_size", image_size))
        config = getattr(pretrained.model, "config", None)
        return with_fixed_size(pretrained.processor, getattr(config, "image_size", 224))

    return processor


def _shown_name(name: str) -> str:
    """A report gets passed on, so it keeps only the end of an absolute path."""
    return "/".join(Path(name).parts[1:][-2:]) if Path(name).expanduser().is_absolute() else name


def analyze(
    model: ModelSource,
    data: Any = None,
    *,
    image_processor: Any = None,
    image_size: int | Sequence[int] | None = None,
    batch_size: int = 8,
    max_images: int | None = None,
    renormalize: bool = True,
    outlier_ratio: float = 3.0,
    outlier_threshold: float | None = None,
    probes: bool = False,
    device: str | None = None,
) -> AnalysisResult:
    """Measure attention distance, entropy and outlier tokens, one layer of one batch at a time.

    Args:
        model: A Hub id, a folder or a model. A model is left exactly as it was.
        data: A Hub id, folder or zip; `pixel_values`; or a Dataset or list of images. By default, three sample photos.
        image_processor: The preprocessing, if not the one stored with the model.
        image_size: Run at this size instead of the processor's.
        max_images: Use a fixed random subset of this size.
        renormalize: Renormalise attention over patch keys. Without it, a head that stares at CLS looks local.
        outlier_ratio: A patch is an outlier above this multiple of its image's median patch norm.
        outlier_threshold: An absolute norm to use instead.
        probes: Also test what the outlier tokens hold, in a second pass.
        device: Where to run a model given by name. By default the accelerator, if there is one.
    """
    if batch_size < 1:
        raise UserError(f"`batch_size` must be at least 1; got {batch_size}.")
    rule = OutlierRule(outlier_ratio, outlier_threshold)
    pretrained, subject = open_subject(model, image_processor, device)
    images = find_images(data, max_images)
    processor = batch_processor(pretrained, image_size)

    accumulator = LocalityAccumulator(rule, renormalize)
    norms, samples, gaussians = NormRecorder(rule), SampleRecorder(NUM_SAMPLES), GaussianRecorder()
    observer = Observer(subject, [MetricsRecorder(accumulator), norms, samples])
    sizes: set[tuple[int, ...]] = set()
    progress = tqdm(desc="Analysing", total=images.count, unit="image", leave=False, delay=2, disable=None)
    with gaussians.attached(subject.encoder), progress:
        for batch in images.batches(processor, batch_size):
            sizes.add(tuple(batch.pixel_values.shape[2:]))
            if len(sizes) > 1:
                raise UserError(f"All `pixel_values` must have one size; got {sorted(sizes)}.")
            samples.start(batch, pretrained.stored_processor)
            observer(batch.pixel_values)
            progress.update(len(batch.names))
    if not sizes:
        raise UserError("There are no images to analyse.")
    per_image = accumulator.per_image()
    if not all(np.isfinite(values).all() for layers in per_image.values() for values in layers):
        raise UserError(
            f"{pretrained.name} gives NaN or infinite values on these images; check its weights and inputs."
        )

    history = Path(pretrained.name, HISTORY_FILE)
    result = AnalysisResult(
        name=_shown_name(pretrained.name),
        per_image=per_image,
        layouts=[observer.layouts[layer] for layer in range(len(subject.blocks))],
        settings={
            "data": images.description,
            "image_size": list(sizes.pop()),
            "renormalize": renormalize,
            "outlier_ratio": outlier_ratio,
            "outlier_threshold": outlier_threshold,
        },
        gaussians=gaussians.summary(),
        norm_histograms=dict(norms.histograms),
        outlier_places=dict(norms.places),
        samples=samples.samples,
        history=read_record(history)["evaluations"] if not isinstance(model, nn.Module) and history.is_file() else [],
        notices=images.notices,
    )
    if probes:
        from .probes import probe_outliers  # scikit-learn is slow to import

        result.probes = probe_outliers(subject, images.batches(processor, batch_size), result.outlier_layer, rule)
    return result
