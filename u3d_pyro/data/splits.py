"""The split that a directory, file or key names, and the validation split of data that defines none."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Bool, Int, UInt64
from numpy import ndarray

from u3d_pyro.data.digests import compute_digest
from u3d_pyro.utils import create_generator

SPLITS = ("train", "val", "test")
VALIDATION_FRACTION = 0.05
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training", "trainval", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "tst", "holdout", "heldout"), "test"),
}
# Words that say nothing about which objects a directory or file holds.
GENERIC_WORDS = "x|y|set|split|data|dataset|images?|labels?|mesh|meshes|models?|objects?|shapes?|volumes?|voxels?|vox"
SPLIT_WORD_PATTERN = re.compile(f"({GENERIC_WORDS})?({'|'.join(SPLIT_ALIASES)})({GENERIC_WORDS})?")


def tokenise_name(name: str) -> list[str]:
    """Return the lower-case words and numbers of a name in snake or camel case. `Ytrain` is two words."""
    if match := re.fullmatch("([xy])_?(tr|te)", name.lower()):  # These two are too short to count in other names.
        return [match[1], "train" if match[2] == "tr" else "test"]
    words = re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    groups = (match.groups() if (match := SPLIT_WORD_PATTERN.fullmatch(word)) else [word] for word in words)
    return [word for group in groups for word in group if word]


def parse_split(name: str) -> str | None:
    """Return the split that a word of `name` spells, as in `X_test`, `testSet` or `val2017`, or None."""
    splits = {SPLIT_ALIASES[word] for word in tokenise_name(name) if word in SPLIT_ALIASES}
    # `train_val` is for training, and `train_test_split` is neither.
    return None if {"train", "test"} <= splits else min(splits, key=SPLITS.index, default=None)


def get_latest_split(*splits: str | None) -> str:
    """Resolve conflicting names in the order train, val, test, so that no name can move held-out data to training."""
    return max(filter(None, splits), key=SPLITS.index, default="train")


def strip_split(name: str) -> str:
    """Return the words of `name` that are neither a split nor generic: `chairs` for `chairs_test_data`."""
    return "_".join(
        word for word in tokenise_name(name) if not (word in SPLIT_ALIASES or re.fullmatch(GENERIC_WORDS, word))
    )


def find_sibling_splits(names: Collection[str], *, is_container: bool, is_array_file: bool = False) -> dict[str, str]:
    """Return the split of each sibling that names one. A class or an object may also be called `train` or `test_tube`.

    Args:
        names: The sibling directories, or the stems of the sibling files.
        is_container: Whether each holds many objects. The name of a single object needs a sibling in another split.
        is_array_file: Whether they are array files, whose names need no support from siblings.

    Returns:
        For each name that is a split, `train`, `val` or `test`.
    """
    splits = {name: split for name in names if (split := parse_split(name))}
    if not splits or (len(splits) == len(names) and len(set(splits.values())) > 1):
        return splits
    subjects = {name: strip_split(name) if name in splits else "_".join(tokenise_name(name)) for name in names}
    subject_splits = defaultdict(set)
    for name, subject in subjects.items():
        subject_splits[subject].add(splits.get(name, "train"))
    allow_suffix = is_array_file or (is_container and len(splits) == len(names))
    return {
        name: split
        for name, split in splits.items()
        if len(subject_splits[subjects[name]]) > 1 or (allow_suffix and _ends_with_split(name))
    }


def _ends_with_split(name: str) -> bool:
    words = [word for word in tokenise_name(name) if not re.fullmatch(rf"\d+|{GENERIC_WORDS}", word)]
    return words[-1] in SPLIT_ALIASES


def add_validation_split(
    splits: Sequence[str], original: Int[ndarray, " objects"], keys: UInt64[ndarray, " objects"] | None, seed: int
) -> list[str]:
    """Move about 5% of the `train` objects to `val`, unless that split exists.

    Args:
        splits: The split of each object.
        original: The index of the first object with equal content.
        keys: A digest of each object, which decides its split. If None, exactly 5% are sampled by index.
        seed: The random seed.

    Returns:
        The new split of each object.
    """
    result, generator = np.array(splits, dtype=object), create_generator(seed)
    if "val" in splits:
        return list(result)
    is_train, is_unique = result == "train", np.bincount(original)[original] == 1
    if keys is not None:
        # An object that also has held-out views or copies keeps its split.
        result[_select_by_key(keys, is_train & ~np.isin(keys, keys[~is_train]), is_unique, generator.bytes(8))] = "val"
    elif len(candidates := np.flatnonzero(is_train & is_unique)) > 1:
        result[generator.choice(candidates, max(1, round(VALIDATION_FRACTION * len(candidates))), False)] = "val"
    return list(result)


def _select_by_key(
    keys: UInt64[ndarray, " objects"],
    is_candidate: Bool[ndarray, " objects"],
    is_unique: Bool[ndarray, " objects"],
    salt: bytes,
) -> Bool[ndarray, " objects"]:
    quantiles = np.array([compute_digest(salt, key.to_bytes(8)) / 2**64 for key in keys.tolist()])
    is_selected = is_candidate & (quantiles < VALIDATION_FRACTION)
    is_selected &= 2 * is_selected.sum() <= is_candidate.sum()
    # A small dataset takes its lowest quantile. Adding objects can return that one to `train`, but never the reverse.
    if len(unique := np.flatnonzero(is_candidate & is_unique)) > 1:
        is_selected[unique[quantiles[unique].argmin()]] = True
    return is_selected
