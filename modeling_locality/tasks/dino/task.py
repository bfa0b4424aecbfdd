"""DINO as a task. Its result is a bare encoder."""

from ...backbones.conversion import Head
from ...core.errors import UserError
from ...core.storage import Json
from ...data.loading import load_for_pretraining
from ...metrics.titles import titles_of
from ...reports.card import CardSection
from ...reports.citations import Citation
from ...transforms.processors import output_size
from ..building import build_model
from ..framing import CropFraming, framing_processor, require_whole_patch
from ..task import Settings, Setup, Task
from .collator import MultiCropCollator
from .model import Dino, DinoOptions
from .trainer import DinoTrainer

_DINO = Citation("DINO", "Emerging Properties in Self-Supervised Vision Transformers", "2104.14294")


class DinoTask(Task):
    head = Head(auto_class="AutoModel")
    option_classes = (MultiCropCollator, CropFraming, DinoOptions)
    other_scores = ()
    card = CardSection(
        pipeline_tag="image-feature-extraction",
        purpose="that extracts image features",
        scores=titles_of("knn_accuracy"),
        has_classes=False,
        citations=lambda recipe: [_DINO],
    )

    def set_up(self, settings: Settings) -> Setup:
        if settings["trainable"] != "all" or settings["trainable_blocks"]:
            raise UserError("DINO trains the whole backbone, so `trainable` must be all, with no `trainable_blocks`.")
        data = load_for_pretraining(settings.data_options())
        encoder, inherited = build_model(settings, self.head, [])
        processor = framing_processor(settings, encoder.config, inherited)
        views: Json = settings.given(MultiCropCollator) | {"crop_size": settings["crop_size"] or output_size(processor)}
        for size in (views["crop_size"], settings["local_crop_size"]):
            require_whole_patch(size, encoder.config)
        model = Dino(encoder, DinoOptions(**settings.given(DinoOptions)))
        return Setup(data, model, MultiCropCollator(image_processor=processor, **views), DinoTrainer)
