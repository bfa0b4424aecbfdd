"""Streaming accuracy. It keeps one tensor of counts, which processes can simply add up."""

from typing import Any

import torch
from torch import Tensor


class Accuracy:
    def __init__(self) -> None:
        self.counts = torch.zeros(3, dtype=torch.long)  # images, top-1 hits, top-5 hits

    def add(self, logits: Tensor, labels: Tensor) -> list[bool]:
        """Count some images, and return which of them are right."""
        hits = (logits.topk(min(5, logits.shape[1])).indices == labels[:, None].to(logits.device)).cpu()
        self.counts += torch.tensor([len(hits), int(hits[:, 0].sum()), int(hits.sum())])
        return hits[:, 0].tolist()

    def compute(self) -> dict[str, Any]:
        images, top1, top5 = self.counts.tolist()
        return {"accuracy": top1 / max(images, 1), "top5_accuracy": top5 / max(images, 1)}
