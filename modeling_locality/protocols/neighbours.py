"""Nearest neighbours by cosine."""

import torch
from torch import Tensor
from torch.nn import functional as F

KNN_NEIGHBOURS, KNN_TEMPERATURE = 20, 0.07
_QUERIES_AT_ONCE = 256
Features = tuple[Tensor, Tensor]  # (images, width) and (images,) labels


def nearest(memory: Tensor, queries: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The cosines and indices of each query's nearest rows of `memory`. Both hold unit vectors."""
    with torch.autocast(memory.device.type, enabled=False):
        found = [(part @ memory.T).topk(min(count, len(memory))) for part in queries.split(_QUERIES_AT_ONCE)]
    return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])


def knn_scores(train: Features, features: Tensor, num_labels: int) -> Tensor:
    """DINO's k-NN (arXiv 2104.14294): the 20 nearest by cosine vote with weights exp(cos / 0.07)."""
    cosines, indices = nearest(F.normalize(train[0]), F.normalize(features), KNN_NEIGHBOURS)
    return torch.zeros(len(features), num_labels).scatter_add_(1, train[1][indices], (cosines / KNN_TEMPERATURE).exp())
