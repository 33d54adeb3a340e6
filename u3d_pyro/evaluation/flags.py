"""The criteria that a check is flagged by. Each has a limit on the size of an effect, and a significance test.

Objects are the only independent observations. The tests of p-values hold for any dependence between an object's views.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float, Shaped
from numpy import ndarray
from scipy.special import rel_entr, stdtrit

from u3d_pyro.evaluation.metrics import INTERVAL_PROBABILITY, VIEW_COUNT_SUFFIXES
from u3d_pyro.evaluation.predictive_statistics import is_covered

STATISTICS_SIGNIFICANCE = 0.05  # for all statistics, view counts and directions together
MEAN_SIGNIFICANCE = 0.01  # for each one-sided t-test
DIRECTIONS = "too narrow", "too wide", "biased high", "biased low"
MIN_COVERAGE, MAX_COVERAGE = 0.8, 0.97
MAX_BIAS = 0.15  # of the mean p-value, from 0.5
MIN_SKILL = 0.2
MIN_PIXEL_COVERAGE = 0.75
MAX_CALIBRATION_ERROR = 0.1
MIN_DIVERSITY = 0.25
MIN_TOTAL_KL, MIN_SITE_KL = 1.0, 0.5  # nats
MIN_SITE_EFFECT = 0.01  # 1 - IoU


class Finding(NamedTuple):
    """A limit that is exceeded. It is a flag if it is significant."""

    label: str
    evidence: str
    is_significant: bool


class _PValueTest(NamedTuple):
    mean: float
    coverage: float
    surprisals: dict[str, float]  # for each direction past its limit, -log of a Chernoff bound on its probability


def find_miscalibrated_statistics(p_values: Mapping[str, xr.DataArray]) -> Iterator[Finding]:
    """Judge each statistic's `[object, given, view]` p-values, with one finding per statistic and direction."""
    min_surprisal = math.log(len(p_values) * len(VIEW_COUNT_SUFFIXES) * len(DIRECTIONS) / STATISTICS_SIGNIFICANCE)
    for name, p_value in p_values.items():
        ordered = p_value.transpose("given", "object", "view")
        tests = {count: _test_p_values(ordered.sel(given=count).to_numpy()) for count in VIEW_COUNT_SUFFIXES}
        for direction in DIRECTIONS:
            exceeded = {count: test for count, test in tests.items() if direction in test.surprisals}
            significant = {
                count: test for count, test in exceeded.items() if test.surprisals[direction] > min_surprisal
            }
            if exceeded:
                evidence = _describe_tests(significant or exceeded, direction.startswith("biased"))
                yield Finding(f"{name} is {direction}", evidence, bool(significant))


def _test_p_values(p_value: Float[ndarray, "objects views"]) -> _PValueTest:
    p_value = p_value[~np.isnan(p_value).all(1)]
    object_count, miss_probability = len(p_value), 1 - INTERVAL_PROBABILITY

    def average(values: Shaped[ndarray, "objects views"]) -> float:
        return values.mean(1, where=~np.isnan(p_value)).mean().item() if object_count else math.nan

    def bound_uniform_mean(deviation: float) -> float:
        return 6 * object_count * max(deviation, 0) ** 2  # A uniform variable is sub-Gaussian with variance 1/12.

    mean, coverage, surprisals = average(p_value), average(is_covered(p_value)), {}
    bias = "biased high" if mean > 0.5 else "biased low"
    if abs(mean - 0.5) > MAX_BIAS:
        surprisals[bias] = bound_uniform_mean(abs(mean - 0.5))
    if coverage < MIN_COVERAGE:
        # A bias alone lowers the coverage too, but its misses are all on one side.
        rarer_tail = min(average(p_value < miss_probability / 2), average(p_value > 1 - miss_probability / 2))
        cause = bias if surprisals and rarer_tail <= miss_probability / 2 else "too narrow"
        divergence = rel_entr([coverage, 1 - coverage], [INTERVAL_PROBABILITY, miss_probability]).sum()
        surprisals[cause] = max(surprisals.get(cause, 0), object_count * divergence)
    if coverage > MAX_COVERAGE:  # |2p - 1| is uniform too, and a far more powerful test than a count of rare misses.
        surprisals["too wide"] = bound_uniform_mean(0.5 - average(abs(2 * p_value - 1)))
    return _PValueTest(mean, coverage, surprisals)


def _describe_tests(tests: Mapping[int, _PValueTest], include_means: bool) -> str:
    given = _join_words(list(map(str, tests))) + (" view" if list(tests) == [1] else " views")
    coverages = _join_words([f"{test.coverage:.0%}" for test in tests.values()])
    means = _join_words([f"{test.mean:.0%}" for test in tests.values()])
    bias = f"{means} of the draws are above the truth, and " * include_means
    return f"given {given}, {bias}90% intervals cover {coverages}"


def find_collapsed_latents(summary: Mapping[str, Any], sites: Sequence[str]) -> Iterator[Finding]:
    """Judge whether the latents vary the shape, whether the guide uses them, and whether any site does neither."""
    if not sites:
        return
    yield from _find_low_means(
        summary,
        "the samples have collapsed",
        "given 1 view, they differ from each other only {diversity:.0%} as much as from the truth",
        diversity=MIN_DIVERSITY,
    )
    yield from _find_low_means(
        summary,
        "the guide has collapsed to the prior",
        "all latents together have a KL of {total_kl:.2f} nats",
        total_kl=MIN_TOTAL_KL,
    )
    tests = {
        site: _test_limits(summary, {f"kl_{site}": MIN_SITE_KL, f"effect_{site}": MIN_SITE_EFFECT}) for site in sites
    }
    for is_significant in (True, False):
        if names := [site for site, test in tests.items() if test is is_significant]:
            label = f"{_join_words(names)} {'has' if len(names) == 1 else 'have'} collapsed"
            evidence = f"KL below {MIN_SITE_KL} nats, and resampling changes the shape by under {MIN_SITE_EFFECT:.0%}"
            yield Finding(label, evidence, is_significant)


def find_poor_predictions(summary: Mapping[str, Any]) -> Iterator[Finding]:
    """Judge the accuracy of the silhouettes, and the calibration of single pixels."""
    yield from _find_low_means(
        summary,
        "skill is low",
        "held-out silhouettes have an IoU of {mask_iou:.2f}, and those of the visual hull {hull_mask_iou:.2f}",
        skill=MIN_SKILL,
    )
    for kind, pixels in {"mask": "mask pixels", "colour": "colours", "depth": "depths"}.items():
        key = f"foreground_{kind}_coverage"
        evidence = f"90% intervals cover {{{key}:.0%}} of the true values"
        yield from _find_low_means(
            summary, f"foreground {pixels} are overconfident", evidence, **{key: MIN_PIXEL_COVERAGE}
        )
    error, standard_error = summary["foreground_calibration_error"], summary["foreground_calibration_error_se"]
    if error > MAX_CALIBRATION_ERROR:
        is_significant = _is_significant(error - MAX_CALIBRATION_ERROR, standard_error, summary["objects"])
        evidence = f"on the foreground, their mean error is {error:.2f}"
        yield Finding("mask probabilities are miscalibrated", evidence, is_significant)


def _find_low_means(summary: Mapping[str, Any], label: str, evidence: str, **limits: float) -> Iterator[Finding]:
    if (is_significant := _test_limits(summary, limits)) is not None:
        yield Finding(label, evidence.format_map(summary), is_significant)


def _test_limits(summary: Mapping[str, Any], limits: Mapping[str, float]) -> bool | None:
    """Return whether all means are significantly below their limits, or None if one is missing or not below."""
    if not all(summary.get(key) is not None and summary[key] < limit for key, limit in limits.items()):
        return None
    count = summary["objects"]
    return all(_is_significant(limit - summary[key], summary[f"{key}_se"], count) for key, limit in limits.items())


def _is_significant(excess: float, standard_error: float | None, object_count: int) -> bool:
    if standard_error is None:
        return False
    return bool(excess > stdtrit(object_count - 1, 1 - MEAN_SIGNIFICANCE) * standard_error)


def _join_words(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
