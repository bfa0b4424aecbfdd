"""Streams images through a model, and measures where it attends."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from pydantic import PositiveInt
from tqdm.auto import tqdm

from ..backbones.hooks import HookedModel
from ..backbones.loading import Pretrained
from ..backbones.registry import find_family
from ..backbones.tracing import NO_HINTS, LayoutHints
from ..core.errors import UserError
from ..core.locations import shown_name
from ..core.options import Options
from ..data.inputs import DEMO_PHOTOS, Images
from ..metrics.locality_accumulator import LocalityAccumulator
from ..metrics.tokens import OutlierRule
from .hooks import GaussianHook, MetricsHook, SampleHook
from .probes import probe_outliers
from .result import Analysis, AnalysisSettings, Origin


@dataclass(kw_only=True, frozen=True)
class AnalysisOptions(Options):
    """The arguments of `analyze` that say how to measure."""

    image_size: int | Sequence[int] | None = None
    batch_size: PositiveInt = 8
    renormalize: bool = True
    rule: OutlierRule = field(default_factory=OutlierRule)
    probes: bool = False
    explorer_blocks: Sequence[PositiveInt] = ()
    hints: LayoutHints = NO_HINTS
    device: str | None = None  # None leaves the model where it is


def measure_locality(pretrained: Pretrained, images: Images, options: AnalysisOptions) -> Analysis:
    processor = pretrained.batch_processor(options.image_size)
    batches = images.batches(processor, options.batch_size)
    first = next(batches, None)
    if first is None:
        raise UserError("There are no images to analyse.")
    size = first.pixel_values.shape[2:]
    backbone = pretrained.backbone(first.pixel_values.shape[1:], options.hints)
    depth = len(backbone.blocks)
    if max(options.explorer_blocks, default=0) > depth:
        raise UserError(f"{pretrained.name} has {depth} blocks, so `explorer_blocks` must be from 1 to {depth}.")
    if options.device is not None:
        backbone.encoder.to(options.device)

    metrics = MetricsHook(LocalityAccumulator(options.rule, options.renormalize))
    samples = SampleHook()
    gaussians = GaussianHook()
    model = HookedModel(backbone, [metrics, samples, gaussians])
    bar = tqdm(desc="Analysing", total=images.count, unit="image", leave=False, delay=2, disable=None)
    with bar:
        for batch in chain([first], batches):
            if batch.pixel_values.shape[2:] != size:
                sizes = [tuple(size), tuple(batch.pixel_values.shape[2:])]
                raise UserError(f"All `pixel_values` must have one size; got {sizes}.")
            samples.start(batch, processor() if any(batch.sizes) else pretrained.stored_processor)
            model(batch.pixel_values)
            bar.update(len(batch.names))
    per_image = metrics.accumulator.per_image()
    if not all(np.isfinite(values).all() for values in chain.from_iterable(per_image.values())):
        raise UserError(f"{pretrained.name} gives NaN or infinite values here. Check its weights and the images.")

    family = find_family(pretrained.model)
    analysis = Analysis(
        name=shown_name(pretrained.name),
        per_image=per_image,
        layouts=list(model.layouts.values()),
        settings=AnalysisSettings(
            data=images.description,
            image_size=list(size),
            renormalize=options.renormalize,
            outlier_ratio=options.rule.ratio,
            outlier_threshold=options.rule.threshold,
        ),
        gaussians=gaussians.summary(depth),
        norm_histograms=metrics.norm_histograms,
        outlier_places=metrics.outlier_places,
        samples=samples.samples,
        notices=images.notices,
        snapshot_bytes=samples.snapshot_bytes,
        origin=Origin(
            model=pretrained.name,
            base_model=getattr(pretrained.config, "base_model_name", None),
            data=None if images.place == DEMO_PHOTOS else images.place,
            converts=family.converts(pretrained.model),
            gains_from_readout=family.gains_from_readout,
            has_test_time_register=bool(getattr(pretrained.config, "register_neurons", None)),
        ),
    )
    if options.probes:
        batches = images.batches(processor, options.batch_size)
        analysis.probes = probe_outliers(backbone, batches, analysis.outlier_layer, options.rule)
    return analysis
