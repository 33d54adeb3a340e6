"""The choice of the views from which each object is inferred."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int
from numpy import ndarray

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.utils import PathLike, require, translate_read_errors

ContextChoice = Sequence[int] | PathLike


def select_context_views(
    dataset: Dataset, objects: Int[ndarray, " objects"], context: ContextChoice
) -> Int[ndarray, "objects views"]:
    """Return each object's view indices: `context` itself, or the object's row in the file `context`."""
    if not isinstance(context, str | os.PathLike):
        rows = [list(map(int, context))] * len(objects)
    else:
        listed = _read_view_list(Path(context))
        rows = []
        for name, label in zip(dataset.names[objects], dataset.labels[objects], strict=True):
            # An object that two categories have is named with its category.
            keys = [(label, name), (label, name.removeprefix(f"{label}_")), name]
            rows.append(next((listed[key] for key in keys if key in listed), []))
            require(rows[-1], f"{context}: has no row for the object {name}")
        require(len(set(map(len, rows))) == 1, f"{context}: its rows must all have the same number of views")
    for index, row in zip(objects, rows, strict=True):
        count = dataset.view_counts[index]
        require(
            row and len(set(row)) == len(row) and 0 <= min(row) <= max(row) < count,
            f"{dataset.path}: {dataset.names[index]} has {count} views, so the context must be different indices "
            f"from 0 to {count - 1}, not {row}",
        )
    return np.array(rows)


def _read_view_list(path: Path) -> dict[object, list[int]]:
    """Read pixelNeRF's rows of a category, an object and view indices, by object and by (category, object)."""
    listed: dict[object, list[int]] = {}
    with translate_read_errors(path, "rows of a category, an object and view indices"):
        for category, name, *indices in filter(None, map(str.split, path.read_text("utf-8-sig").splitlines())):
            listed[name] = listed[category, name] = list(map(int, indices))
    return listed
