"""Measures where a model's attention goes, and finds its outlier tokens."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from torch import nn
from transformers import BaseImageProcessor

from ..analysis.explored_blocks import select_blocks, take_snapshots
from ..analysis.measuring import AnalysisOptions, measure_locality
from ..backbones.loading import ModelSource, announce, as_sources, load_pretrained, stored_intensity
from ..backbones.tracing import LayoutHints
from ..core.devices import choose_device
from ..core.files import ANALYSIS_FILES, HISTORY_FILE
from ..core.options import parse_options
from ..core.output_folder import OutputFolder
from ..core.provenance import Provenance
from ..core.storage import read_record
from ..data.inputs import ImageInput, find_images
from ..data.options import DataOptions
from ..metrics.tokens import OutlierRule
from ..reports.analysis_result import AnalysisResult, AnalysisResults
from . import NOT_FOR_ANALYSING


@overload
def analyze(model: ModelSource, data: ImageInput = None, **options: Any) -> AnalysisResult: ...
@overload
def analyze(model: Sequence[ModelSource], data: ImageInput = None, **options: Any) -> AnalysisResults: ...
def analyze(
    model: ModelSource | Sequence[ModelSource],
    data: ImageInput = None,
    *,
    image_processor: BaseImageProcessor | None = None,
    image_size: int | Sequence[int] | None = None,
    batch_size: int = 8,
    max_images: int | None = None,
    renormalize: bool = True,
    outlier_ratio: float = 3.0,
    outlier_threshold: float | None = None,
    probes: bool = False,
    explorer_blocks: Sequence[int] = (),
    blocks: Sequence[nn.Module] | None = None,
    grid: Sequence[int] | None = None,
    num_prefix_tokens: int | None = None,
    device: str | None = None,
    output_dir: str | os.PathLike | None = None,
    **reading: Any,
) -> AnalysisResult | AnalysisResults:
    """Measure attention distance, entropy and outlier tokens, one layer of one batch at a time.

    The model can be any ViT whose blocks call torch's SDPA or `MultiheadAttention`, or `gaussian_attention`. One
    forward pass shows its `blocks`, `grid` and `num_prefix_tokens`. Where it cannot, the error asks for them.

    Args:
        model: A Hub id, a folder or a model. A list of them gives a list of results. A model is left exactly as it was.
        data: A Hub id, folder or zip; one image or a list of them (PIL, path, or a height x width x channels array);
            a Dataset; or ready `pixel_values`. By default, three sample photos.
        image_processor: The preprocessing, if not the one stored with the model.
        image_size: Run at this size instead of the processor's.
        batch_size: Images per forward pass.
        max_images: Use a fixed random subset of this size.
        renormalize: Renormalise attention over patch keys. Otherwise a head that attends to CLS seems local.
        outlier_ratio: A patch is an outlier above this multiple of its image's median patch norm.
        outlier_threshold: An absolute norm to use instead.
        probes: Also test what the outlier tokens hold, in a second pass.
        explorer_blocks: Blocks of the first model, counted from 1, that the report's explorer must include.
        blocks: The model's blocks, each of which takes and returns (batch, tokens, width).
        grid: The (rows, columns) of its patches.
        num_prefix_tokens: How many tokens come before the patches.
        device: Where to run a model given by name. By default the accelerator, if there is one.
        output_dir: Also write the report here, as the result's `save` does.
        reading: The command's data flags, such as `eval_split` or `bands`.
    """
    [data_options] = parse_options(reading, DataOptions, omit=NOT_FOR_ANALYSING)
    if output_dir is not None:
        OutputFolder(output_dir).require_free(*ANALYSIS_FILES)
    sources = as_sources(model)
    options = AnalysisOptions(
        image_size=image_size,
        batch_size=batch_size,
        renormalize=renormalize,
        rule=OutlierRule(outlier_ratio, outlier_threshold),
        probes=probes,
        explorer_blocks=explorer_blocks,
        hints=LayoutHints(blocks=blocks and list(blocks), grid=grid, num_prefix_tokens=num_prefix_tokens),
    )
    announce(sources[0], None if isinstance(sources[0], nn.Module) else device)
    trained = stored_intensity(sources[0], image_processor)
    images = find_images(data, max_images, trained=trained, options=data_options)
    if probes or len(sources) > 1:
        images = images.replayable()
    results = AnalysisResults()
    for source in sources:
        pretrained = None  # frees the previous model before the next one is loaded
        pretrained = load_pretrained(source, image_processor)
        place = None if isinstance(source, nn.Module) else str(choose_device(device))
        own_images = images.for_model(pretrained.stored_processor)
        own_options = replace(options, device=place, explorer_blocks=() if results else options.explorer_blocks)
        result = AnalysisResult.of(measure_locality(pretrained, own_images, own_options))
        if any(other.name == result.name for other in results):
            result.name += f" ({len(results) + 1})"
        if not isinstance(source, nn.Module):
            result.provenance = Provenance.find(pretrained.name)
            history = Path(pretrained.name, HISTORY_FILE)
            result.history = read_record(history)["evaluations"] if history.is_file() else []
        results.append(result)

    # The explorer shows every model at the depths where any of them is most local, which are known only now.
    selection = select_blocks(results, options.explorer_blocks)
    for index in reversed(range(len(sources))):
        pretrained = pretrained or load_pretrained(sources[index], image_processor)
        take_snapshots(results[index], pretrained, selection, index, options.hints)
        pretrained = None
    if output_dir is not None:
        results.save(output_dir)
    return results if isinstance(model, list | tuple) else results[0]
