"""Keeps the features of photos on the disk, so that a later command on the same photos skips the backbone."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from ... import __version__

logger = logging.getLogger(__name__)

MAX_BYTES = 10 * 2**30
_SPARE_BYTES = 2 * 2**30  # the cache must leave room on the disk for the model that is being trained
# These config fields differ from one round of labelling to the next, and do not change the features.
_OTHER_FIELDS = ("id2label", "label2id", "semantic_loss_ignore_index", "_name_or_path", "architectures", "auto_map")


def digest(*parts: object) -> str:
    """Return a hash of tensors' contents, and of the `repr` of anything else."""
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            hashed.update(repr((part.shape, part.dtype)).encode())
            hashed.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            hashed.update(repr(part).encode())
    return hashed.hexdigest()[:32]


def _checksum(key: str, features: list[Tensor]) -> Tensor:
    return torch.tensor(list(bytes.fromhex(digest(key, *features))), dtype=torch.uint8)


class DiskCache:
    """Remembers what `compute` returns for each input.

    A file's name is a digest of the encoder's weights and config, of `variant`, and of the input's pixels. So the
    features of another model, size or version of a photo are never taken for these. A file also holds a digest of
    its contents, and is computed again if that does not match. Past `MAX_BYTES`, the files that were used longest ago
    are deleted.

    Args:
        encoder: The model that `compute` runs. Its weights must not change while the cache is in use.
        variant: Whatever else decides the result, such as the precision.
    """

    def __init__(self, encoder: Any, compute: Callable[[Tensor], list[Tensor]], variant: object) -> None:
        self.compute = compute
        self.folder = Path(constants.HF_ASSETS_CACHE, "modeling-locality", "features")
        config = encoder.config.to_dict() if hasattr(encoder, "config") else {}
        fields = {name: config[name] for name in sorted(config) if name not in _OTHER_FIELDS}
        self._model_digest = digest(__version__, variant, fields, encoder, *encoder.state_dict().values())
        self._free_bytes = 0
        self._is_writable = True

    def __call__(self, pixel_values: Tensor, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
        """Return the features on the CPU, in `dtype`."""
        key = digest(self._model_digest, pixel_values, dtype)
        path = self.folder / f"{key}.safetensors"
        with suppress(OSError, SafetensorError, KeyError):
            stored = load(path.read_bytes())
            features = [stored[str(index)] for index in range(len(stored) - 1)]
            if _checksum(key, features).equal(stored["checksum"]):
                with suppress(OSError):  # a read-only cache still serves
                    path.touch()
                return features
        features = [each.to("cpu", dtype).contiguous() for each in self.compute(pixel_values)]
        if self._is_writable:
            tensors = {str(index): each for index, each in enumerate(features)}
            try:
                self._write(path, save(tensors | {"checksum": _checksum(key, features)}))
            except OSError as error:
                self._is_writable = False
                logger.warning(f"Features are not kept for the next round, since the cache cannot be written: {error}")
        return features

    def _write(self, path: Path, contents: bytes) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if len(contents) > self._free_bytes:
            self._free_bytes = self._make_room()
        if shutil.disk_usage(self.folder).free < _SPARE_BYTES:
            raise OSError(f"the disk of {self.folder} is nearly full.")
        self._free_bytes -= len(contents)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        try:
            partial.write_bytes(contents)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self) -> int:
        """Delete the least recently used files until a tenth of the cache is free, and return how much to write.

        That is only a little, so that several processes notice each other's files.
        """
        files = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):  # another process has deleted it
                files.append((path.stat().st_mtime, path.stat().st_size, path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used <= 0.9 * MAX_BYTES:
                break
            path.unlink(missing_ok=True)
            used -= size
        return MAX_BYTES // 100
