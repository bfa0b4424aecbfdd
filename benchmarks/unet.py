"""The rival: segmentation-models-pytorch's U-Net on a pretrained ResNet-18, trained for a given time.

It gets what we get: the same reader, crops and jitter, bfloat16 where the CPU has it, and a schedule that fits.
Its photos are decoded once, and it runs channels last.
"""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from modeling_locality.backbones.exported import open_session
from modeling_locality.core.devices import evaluating, has_fast_bf16, precision
from modeling_locality.data.loading import Data
from modeling_locality.metrics.iou import ConfusionMatrix
from modeling_locality.models import IGNORE
from modeling_locality.transforms.processors import normalize
from modeling_locality.transforms.segmentation_collator import SegmentationCollator

BATCH_SIZE, CROP_SIZE, WARMUP = 4, 224, 0.05


def _class_map(logits: Tensor, image: Tensor) -> Tensor:
    return logits[0, :, : image.shape[1], : image.shape[2]].max(0).indices


class UNet:
    def __init__(self, data: Data) -> None:
        import segmentation_models_pytorch as smp  # only a benchmark that builds the U-Net needs it

        self.data, classes = data, len(data.class_names)
        self.model = smp.Unet("tu-resnet18", classes=classes).to(memory_format=torch.channels_last)
        self.dice = smp.losses.DiceLoss("multiclass", ignore_index=IGNORE)
        self.collator = SegmentationCollator(
            classes, crop_size=CROP_SIZE, rescale_range=(0.75, 1.35), ignore_index=None
        )
        self.bf16 = has_fast_bf16(torch.device("cpu"))

    def _logits(self, pixel_values: Tensor) -> Tensor:
        with precision(self.model, self.bf16):
            return self.model(pixel_values.contiguous(memory_format=torch.channels_last)).float().contiguous()

    def train(self, deadline: float, learning_rate: float) -> int:
        """Train with cross-entropy and Dice until `time.monotonic` reaches the deadline. Return the steps taken."""
        rows = list(self.data.rows["train"])
        optimizer = torch.optim.AdamW(self.model.parameters(), learning_rate, weight_decay=0.05, fused=True)
        start, steps = time.monotonic(), 0
        while True:
            for indices in torch.randperm(len(rows)).split(BATCH_SIZE):
                progress = (time.monotonic() - start) / (deadline - start)
                if progress >= 1:
                    return steps
                optimizer.param_groups[0]["lr"] = learning_rate * min(progress / WARMUP, 1) * (1 - progress)
                batch = self.collator([rows[index] for index in indices])
                logits = self._logits(batch["pixel_values"])
                (F.cross_entropy(logits, batch["labels"]) + self.dice(logits, batch["labels"])).backward()
                optimizer.step()
                optimizer.zero_grad()
                steps += 1

    def _pixel_values(self, image: Tensor) -> Tensor:
        height, width = image.shape[1:]
        return F.pad(normalize(image, self.collator.processor), (0, -width % 32, 0, -height % 32))[None]

    def predict(self, image: Tensor) -> Tensor:
        with evaluating(self.model):
            return _class_map(self._logits(self._pixel_values(image)), image)

    def exported(self, graph: Path) -> Callable[[Tensor], Tensor]:
        """Return what `predict` does, in onnxruntime with the settings that our exports get."""
        shapes = ({2: 32 * torch.export.Dim("rows"), 3: 32 * torch.export.Dim("columns")},)
        sample = (torch.zeros(1, 3, 96, 128),)
        torch.onnx.export(self.model.eval(), sample, graph, input_names=["x"], dynamic_shapes=shapes, verbose=False)
        session = open_session(graph)

        def predict(image: Tensor) -> Tensor:
            [logits] = session.run(None, {"x": self._pixel_values(image).contiguous().numpy()})
            return _class_map(torch.from_numpy(logits), image)

        return predict

    def mean_iou(self) -> float:
        matrix = ConfusionMatrix(len(self.data.class_names))
        for row in self.data.rows["eval"]:
            matrix.add(self.predict(row["image"]), row["mask"])
        return matrix.compute()["mean_iou"]
