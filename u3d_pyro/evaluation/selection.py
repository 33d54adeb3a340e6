"""Select the objects to score, and count their overlap with the run's training objects."""

import numpy as np
from jaxtyping import Int
from numpy import ndarray

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.geometry.frame import get_half_side
from u3d_pyro.runs.run import Run
from u3d_pyro.utils import require, subsample_evenly

OVERLAP_KEYS = ("trained_left_out", "trained_scored", "new_views_scored", "overlap_unknown")


def select_objects(
    run: Run, dataset: Dataset, split: str, max_count: int | None, min_view_count: int = 0
) -> tuple[Int[ndarray, " objects"], dict[str, int]]:
    """Select evenly spaced objects of a split, without duplicates of an earlier split or the run's training objects.

    The `train` split keeps its training objects. New views of them are kept only if the split has nothing else, so
    that no held-out mean mixes the two.

    Args:
        run: The trained run.
        dataset: The data to score.
        split: "train", "val" or "test".
        max_count: The maximum number of objects, or None for all.
        min_view_count: Skip objects with fewer views.

    Returns:
        The object indices, and the counts `repeats_left_out`, `too_few_views` and `OVERLAP_KEYS`.

    Raises:
        InputError: If no object remains.
    """
    record = run.training_objects.recover(dataset, run.domain.fingerprint, run.frozen)
    origins, matches = dataset.digests[:, 0], np.isin(dataset.digests, record.digests)
    has_same_content = matches[:, 1:].any(1)
    # Held-out views are certainly new only if the run was trained on the other views of this very partition.
    has_trained_sibling = (origins > 0) & np.isin(origins, origins[has_same_content])
    is_trained = has_same_content | (matches[:, 0] & ~has_trained_sibling)
    is_new_views = ~is_trained & (has_trained_sibling | (run.config.single_object and split != "train"))
    fresh, repeat_count = dataset.fresh(split)
    kept = fresh
    if split != "train":
        kept = fresh[~is_trained[fresh]]
        kept = kept if is_new_views[kept].all() else kept[~is_new_views[kept]]
    message = f"{dataset.path}: {run.name} was trained on all {len(fresh)} objects of split {split!r}"
    require(len(kept), f"{message}; only --split train scores training objects")
    eligible = kept[dataset.view_counts[kept] >= min_view_count]
    require(len(eligible), f"{dataset.path}: no object of split {split!r} has the {min_view_count} views a check needs")
    indices = subsample_evenly(eligible, max_count)
    if run.domain.one_object:
        _require_training_cube(run, dataset, indices)
    overlap = len(fresh) - len(kept), is_trained[indices].sum(), is_new_views[indices].sum(), not record.is_complete
    counts = {"repeats_left_out": repeat_count, "too_few_views": len(kept) - len(eligible)}
    return indices, counts | dict(zip(OVERLAP_KEYS, map(int, overlap), strict=True))


def _require_training_cube(run: Run, dataset: Dataset, indices: Int[ndarray, " objects"]) -> None:
    """The weights store one object at its position in the training cube, and another import may fit another cube."""
    frame = np.array(run.domain.to_user)
    half_side = get_half_side(frame)
    centre, up = (" ".join(f"{x + 0:.6f}" for x in vector) for vector in (frame[:3, 3], frame[:3, 2] / half_side))
    require(
        np.allclose(dataset.to_user[indices], frame, rtol=0, atol=1e-3 * half_side),
        f"{dataset.path}: has another cube than {run.name} learned its object in; "
        f"import it with --centre {centre} --half-side {half_side:.6g} --up {up}",
    )
