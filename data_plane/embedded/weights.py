"""Reads a model's weights from safetensors files."""

from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Importing it registers bfloat16 with numpy.
import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from data_plane.contract.failure import StartupError
from data_plane.embedded.config import Floats
from data_plane.embedded.files import weight_files


class Weights:
    """A model's tensors by name, read one at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._digest = xxhash.xxh3_64()
        try:
            files: list[Any] = [safe_open(path, "numpy") for path in weight_files(folder)]
        except (OSError, SafetensorError) as problem:
            raise self._damaged(str(problem)) from None
        self._file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    @property
    def fingerprint(self) -> str:
        """A hash of all tensors read so far."""
        return self._digest.hexdigest()

    def read(self, name: str, *shape: int) -> Floats:
        """Return an fp32 copy of a tensor, so that the file may be overwritten while in use."""
        if name not in self:
            raise self._damaged(f"{name} is missing")
        tensor: Floats = self._file_of[name].get_tensor(name).astype(np.float32)
        if tensor.shape != shape:
            raise self._damaged(f"{name} has the shape {tensor.shape}, not {shape}")
        self._digest.update(tensor.data)
        return tensor

    def _damaged(self, cause: str) -> StartupError:
        return StartupError(f"cannot use the weights in {self._folder}: {cause}; fetch them again")
