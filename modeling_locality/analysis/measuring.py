"""Streaming images through a model, and measuring where it looks."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from tqdm.auto import tqdm

from ..backbones.backbone import Backbone
from ..backbones.hooks import HookedModel
from ..backbones.loading import Pretrained
from ..backbones.registry import require_family
from ..core.errors import UserError
from ..core.locations import shown_name
from ..core.validation import require_between
from ..data.inputs import DEMO_PHOTOS, Images
from ..metrics.locality_accumulator import LocalityAccumulator
from ..metrics.tokens import OutlierRule
from .hooks import GaussianHook, MetricsHook, NormHook, SampleHook
from .result import Analysis, Origin
from .snapshots import SnapshotHook

NUM_SAMPLES = 3


@dataclass(kw_only=True, frozen=True)
class AnalysisOptions:
    """The arguments of `analyze` that say how to measure."""

    image_size: int | Sequence[int] | None = None
    batch_size: int = 8
    renormalize: bool = True
    rule: OutlierRule = field(default_factory=OutlierRule)
    probes: bool = False
    explorer_bytes: int = 0

    def __post_init__(self) -> None:
        require_between(self, 1, torch.inf, "batch_size")


def measure_locality(pretrained: Pretrained, backbone: Backbone, images: Images, options: AnalysisOptions) -> Analysis:
    processor, rule = pretrained.batch_processor(options.image_size), options.rule
    accumulator = LocalityAccumulator(rule, options.renormalize)
    norms, samples, gaussians = NormHook(rule), SampleHook(NUM_SAMPLES), GaussianHook()
    explorer = SnapshotHook(backbone, options.explorer_bytes)
    observer = HookedModel(backbone, [MetricsHook(accumulator), norms, samples, explorer])
    sizes: set[tuple[int, ...]] = set()
    bar = tqdm(desc="Analysing", total=images.count, unit="image", leave=False, delay=2, disable=None)
    with gaussians.attached(backbone.encoder), bar:
        for batch in images.batches(processor, options.batch_size):
            sizes.add(tuple(batch.pixel_values.shape[2:]))
            if len(sizes) > 1:
                raise UserError(f"All `pixel_values` must have one size; got {sorted(sizes)}.")
            samples.start(batch, processor() if any(batch.sizes) else pretrained.stored_processor)
            observer(batch.pixel_values)
            bar.update(len(batch.names))
    if not sizes:
        raise UserError("There are no images to analyse.")
    per_image = accumulator.per_image()
    if not all(np.isfinite(values).all() for layers in per_image.values() for values in layers):
        raise UserError(
            f"{pretrained.name} gives NaN or infinite values on these images; check its weights and inputs."
        )

    family = require_family(pretrained.model, "observe")
    analysis = Analysis(
        name=shown_name(pretrained.name),
        per_image=per_image,
        layouts=[observer.layouts[layer] for layer in range(len(backbone.blocks))],
        settings={
            "data": images.description,
            "image_size": list(sizes.pop()),
            "renormalize": options.renormalize,
            "outlier_ratio": rule.ratio,
            "outlier_threshold": rule.threshold,
        },
        gaussians=gaussians.summary(),
        norm_histograms=dict(norms.histograms),
        outlier_places=dict(norms.places),
        samples=samples.samples,
        notices=images.notices,
        snapshots=explorer.snapshots(),
        origin=Origin(
            model=pretrained.name,
            data=None if images.place == DEMO_PHOTOS else images.place,
            converts=family.converts(pretrained.model),
            gains_from_readout=family.gains_from_readout,
            has_test_time_register=bool(getattr(getattr(backbone.encoder, "config", None), "register_neurons", None)),
        ),
    )
    if options.probes:
        from .probes import probe_outliers  # scikit-learn is slow to import

        batches = images.batches(processor, options.batch_size)
        analysis.probes = probe_outliers(backbone, batches, analysis.outlier_layer, rule)
    return analysis
