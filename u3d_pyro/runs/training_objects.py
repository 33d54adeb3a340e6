"""A run's `training_objects.safetensors`: the digests of the objects that its weights were trained on.

An object is recognised after renaming, importing at another size or resolution, and `data render`. Objects from a
dataset of format 3 are recognised only by equal volumes or images. An edited mesh, an array imported with another up
axis, and re-encoded photos count as new objects.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.numpy
from jaxtyping import UInt64
from numpy import ndarray
from safetensors import SafetensorError

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.utils import PathLike, stage_output, translate_read_errors

TRAINING_OBJECTS_FILE = "training_objects.safetensors"


@dataclass(frozen=True, eq=False)
class TrainingObjects:
    """The default value is for a run with no record, as in format 5."""

    digests: UInt64[ndarray, " digests"] = field(default_factory=lambda: np.zeros(0, np.uint64))
    is_complete: bool = False  # whether the run was trained on no other object

    def add(self, dataset: Dataset) -> "TrainingObjects":
        """Return a record that also has the dataset's `train` split."""
        digests = dataset.digests[dataset.splits == "train"]
        return TrainingObjects(np.union1d(self.digests, digests[digests > 0]), self.is_complete)

    def recover(self, dataset: Dataset, fingerprint: str, frozen: bool) -> "TrainingObjects":
        """Fill an incomplete record from `dataset`, if that has the run's `fingerprint`."""
        if self.is_complete or dataset.fingerprint != fingerprint:
            return self
        return TrainingObjects(self.add(dataset).digests, not frozen)  # A frozen model may have seen other data.

    @staticmethod
    def read(run_directory: PathLike) -> "TrainingObjects":
        if not (path := Path(run_directory, TRAINING_OBJECTS_FILE)).exists():
            return TrainingObjects()
        with translate_read_errors(path, "a record of training objects", SafetensorError):
            arrays = safetensors.numpy.load(path.read_bytes())
            return TrainingObjects(arrays["digests"], bool(arrays["is_complete"].item()))

    def write(self, run_directory: PathLike) -> None:
        arrays = {"digests": self.digests, "is_complete": np.array([self.is_complete])}
        with stage_output(Path(run_directory, TRAINING_OBJECTS_FILE), replace=True) as staged_file:
            staged_file.write_bytes(safetensors.numpy.save(arrays))
