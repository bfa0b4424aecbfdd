"""Peak memory of the streaming mIoU at 150 classes and 512 px, against keeping every mask to score at the end."""

from collections.abc import Iterator
from functools import partial

import torch

from modeling_locality.metrics.iou import ConfusionMatrix

from .measure import peak_bytes, print_hardware


def masks(count: int) -> Iterator[torch.Tensor]:
    return (torch.randint(150, (2, 512, 512), dtype=torch.uint8) for _ in range(count))


def streamed(count: int) -> None:
    matrix = ConfusionMatrix(150)
    for prediction, truth in masks(count):
        matrix.add(prediction, truth)


def kept(count: int) -> None:
    ConfusionMatrix(150).add(*torch.stack(list(masks(count)), dim=1))


def main() -> None:
    print_hardware()
    for count in (20, 200):
        peaks = [peak_bytes(partial(score, count), torch.device("cpu")) / 1e6 for score in (streamed, kept)]
        print(f"{count} images: streamed {peaks[0]:.0f} MB, kept {peaks[1]:.0f} MB")


if __name__ == "__main__":
    main()
