"""DINO as a task. Its result is a backbone without a head."""

from dataclasses import dataclass, replace

from transformers import TrainingArguments

from ...backbones.conversion import Head
from ...core.errors import UserError
from ...data.loading import Data, load_for_pretraining
from ...metrics.review import titles_of
from ...reports.card import CardSection, Citation
from ...training.parallel import will_shard
from ...transforms.processors import output_size
from ..building import build_model
from ..framing import CropFraming, framing_processor, require_whole_patch
from ..settings import Settings
from ..task import Setup, Task
from .collator import MultiCropCollator
from .model import Dino, DinoOptions
from .trainer import DinoTrainer

_DINO = Citation("DINO", "Emerging Properties in Self-Supervised Vision Transformers", "2104.14294")


@dataclass(frozen=True)
class DinoTaskOptions:
    collator: MultiCropCollator
    framing: CropFraming
    dino: DinoOptions


class DinoTask(Task):
    head = Head(auto_class="AutoModel")
    options_class = DinoTaskOptions
    other_scores = ()
    card = CardSection(
        pipeline_tag="image-feature-extraction",
        purpose="that extracts image features",
        scores=titles_of("knn_accuracy"),
        has_classes=False,
        citations=lambda recipe: [_DINO],
    )

    def load_data(self, settings: Settings) -> Data:
        return load_for_pretraining(settings.data)

    def set_up(self, settings: Settings[DinoTaskOptions], args: TrainingArguments) -> Setup:
        if settings.run.trainable != "all" or settings.run.trainable_blocks:
            raise UserError("DINO trains the whole backbone, so `trainable` must be all, with no `trainable_blocks`.")
        if will_shard(args) or args.n_gpu > 1:
            raise UserError("DINO needs a whole teacher on each process. Use `accelerate launch` with DDP, or one GPU.")
        if args.load_best_model_at_end:
            raise UserError("`load_best_model_at_end` does not apply to DINO, whose result is the final teacher.")
        options = settings.task
        data = self.load_data(settings)
        encoder, inherited = build_model(settings, self.head, [])
        processor = framing_processor(options.framing, options.collator.crop_size, encoder.config, inherited)
        crop_size = options.collator.crop_size or output_size(processor) or encoder.config.image_size
        for size in (crop_size, options.collator.local_crop_size):
            require_whole_patch(size, encoder.config)
        collator = replace(options.collator, image_processor=processor, crop_size=crop_size)
        return Setup(data, Dino(encoder, options.dino), collator, trainer_class=DinoTrainer)
