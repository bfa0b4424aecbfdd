"""One step of plain SGD at a rate of 1, whose change to the weights is the gradient."""

import copy
import sys

import torch
from torch.nn import functional as F
from transformers import TrainingArguments

from modeling_locality import LocalityTrainer, SegmentationCollator
from tests.support.models import SEGMENTER, tiny


def largest_gradient_error(folder, batch, steps):
    torch.manual_seed(0)
    model, pixels, masks = tiny(SEGMENTER, num_labels=3), torch.randn(4, 3, 16, 16), torch.randint(3, (4, 16, 16))
    masks[0], masks[1, 1:], masks[2, :5] = 255, 255, 255
    start = copy.deepcopy(model)
    F.cross_entropy(start(pixels).logits, masks, ignore_index=255).backward()
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": steps, "max_steps": 1}
    plain = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "save_strategy": "no", "use_cpu": True}
    rows = [{"pixel_values": image, "mask": mask} for image, mask in zip(pixels, masks, strict=True)]
    LocalityTrainer(model, TrainingArguments(folder, **sizes, **plain), SegmentationCollator(3), rows).train()
    pairs = zip(start.parameters(), model.parameters(), strict=True)
    return max((before - after - before.grad).abs().max().item() for before, after in pairs)


if __name__ == "__main__":
    for sizes in ((2, 1), (1, 2)):
        print(f"error={largest_gradient_error(sys.argv[1], *sizes)};")
