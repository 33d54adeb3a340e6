"""Summarise and compare checks. Standard errors are over objects, because an object's views are not independent."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from scipy.special import stdtrit

from u3d_pyro.evaluation.check_format import get_kl_terms, get_variables, open_check
from u3d_pyro.evaluation.flags import find_collapsed_latents, find_miscalibrated_statistics, find_poor_predictions
from u3d_pyro.evaluation.metrics import VIEW_COUNT_SUFFIXES, compute_mean_and_error, linearise_ratio
from u3d_pyro.evaluation.predictive_statistics import is_covered
from u3d_pyro.evaluation.selection import OVERLAP_KEYS
from u3d_pyro.utils import PathLike, require

MAX_RELIABLE_PARETO_K = 0.7
SIGNIFICANCE_QUANTILE = 0.975  # of Student's t


def summarise_check(check: xr.DataTree) -> dict[str, Any]:
    """Aggregate a check over objects, and flag poor predictions, miscalibrated statistics and collapsed latents.

    Statistics are judged by Chernoff bounds, which hold however an object's views are correlated: a calibrated model
    gets any such flag with a probability under 5%. With three statistics, "too narrow" needs a coverage of at most 43%
    on 10 objects, 65% on 30 and 77% on 100; if the statistic is also biased, over 5% must miss on each side. The other
    flags use a one-sided t-test over objects at 1%. The limit on skill was set on validation objects of ModelNet10 and
    on random solids.

    Args:
        check: The result of `check` or `open_check`.

    Returns:
        A JSON-serialisable dict of means, with standard errors as `<key>_se`. Keys that end in `_1` and `_2` are for
        one and two input views. `flags` has a sentence for each failed criterion, and `flagged` is whether any failed.
        `inconclusive` has one for each limit that is exceeded but not significantly for this many objects.
    """
    scores = check["scores"].to_dataset()
    statistics = [str(name) for name, values in check["observed_data"].items() if values.notnull().any()]
    columns = {str(name): values for name, values in scores.items() if name != "pareto_k"}
    max_improvement = (1 - scores["hull_mask_iou"].mean()).clip(min=0.01)
    columns["skill"] = (scores["mask_iou"] - scores["hull_mask_iou"]) / max_improvement
    for name in statistics:
        for view_count, suffix in VIEW_COUNT_SUFFIXES.items():
            p_value, std = (check[group].to_dataset()[name].sel(given=view_count) for group in ("p_value", "spread"))
            columns[f"{name}_coverage{suffix}"] = is_covered(p_value).where(p_value.notnull()).mean("view")
            columns[f"{name}_p_value{suffix}"] = p_value.mean("view")
            columns[f"{name}_spread{suffix}"] = std.where(p_value.notnull()).mean("view")
    kl_terms = {site: term.mean(("chain", "draw")) for site, term in get_kl_terms(check).items()}
    columns |= {f"kl_{site}": term for site, term in kl_terms.items()}
    columns |= {f"effect_{site}": effect for site, effect in get_variables(check, "site_effects").items()}
    columns["total_kl"] = sum(kl_terms.values(), xr.zeros_like(scores["mask_iou"]))
    if "draw_disagreement" in scores:  # Format 1 lacks it.
        columns["diversity"] = linearise_ratio(columns.pop("draw_disagreement"), columns.pop("truth_disagreement"))
    for region, key in (("all", "calibration_error"), ("foreground", "foreground_calibration_error")):
        columns[key] = _compute_calibration_errors(check["calibration"].to_dataset().sel(region=region))

    summary: dict[str, Any] = {"objects": scores.sizes["object"], "draws": check["posterior"].sizes["draw"]}
    summary |= {name: int(check.attrs[name]) for name in ("version", "repeats_left_out", "too_few_views", "views_read")}
    summary |= {name: int(check.attrs[name]) for name in (*OVERLAP_KEYS, "out_of_range") if name in check.attrs}
    for name, column in columns.items():
        summary |= _summarise_column(name, column)
    summary["unreliable_weights"] = (scores["pareto_k"] > MAX_RELIABLE_PARETO_K).mean().item()
    empty_sites = [site for site, z in get_variables(check, "posterior").items() if not z.size]  # with --latents 0
    sites = [site for site in kl_terms if site not in empty_sites]
    findings = [
        *find_miscalibrated_statistics({name: check["p_value"].to_dataset()[name] for name in statistics}),
        *find_collapsed_latents(summary, sites),
        *find_poor_predictions(summary),
    ]
    for key, is_significant in (("flags", True), ("inconclusive", False)):
        summary[key] = [f"{f.label}: {f.evidence}." for f in findings if f.is_significant == is_significant]
    return summary | {"statistics": statistics, "sites": sites, "flagged": bool(summary["flags"])}


def _compute_calibration_errors(bins: xr.Dataset) -> xr.DataArray:
    """Return per-object values whose mean is the expected calibration error of all objects' pixels together."""
    residuals = bins["predicted"] - bins["hits"]
    errors = (residuals * np.sign(residuals.sum("object"))).sum("bin")
    return linearise_ratio(errors, bins["pixels"].sum("bin")).fillna(0)


def compare(first: xr.DataTree | PathLike, second: xr.DataTree | PathLike) -> dict[str, Any]:
    """Compare the held-out log scores of two checks, paired by object.

    Args:
        first: A check, or a path that `open_check` accepts.
        second: Another check of the same objects.

    Returns:
        The count `objects`; the mean log scores `first` and `second` and their `difference`, in nats per view, with
        standard errors as `<key>_se`; and `better`: "first" or "second" by a paired t-test at 5%, or else None.

    Raises:
        InputError: If the checks differ in data, objects, kinds of image, or numbers of views or draws.
    """
    source = " and ".join(str(c.attrs["run"] if isinstance(c, xr.DataTree) else c) for c in (first, second))
    checks = [check if isinstance(check, xr.DataTree) else open_check(check) for check in (first, second)]
    first_scores, second_scores = (check["scores"].to_dataset()["log_score"] for check in checks)
    matches = {
        "data": checks[0].attrs["fingerprint"] == checks[1].attrs["fingerprint"],
        "objects": np.array_equal(first_scores["object"], second_scores["object"]),
        "kinds of image": all(checks[0].attrs[key] == checks[1].attrs[key] for key in ("kinds", "colours")),
        "numbers of views": checks[0]["log_likelihood"].sizes["view"] == checks[1]["log_likelihood"].sizes["view"],
        "numbers of draws": checks[0]["posterior"].sizes["draw"] == checks[1]["posterior"].sizes["draw"],
    }
    for setting, is_equal in matches.items():
        require(is_equal, f"{source}: were checked with different {setting}, so their log scores are not comparable")
    result: dict[str, Any] = {"objects": len(first_scores)} | _summarise_column("first", first_scores)
    result |= _summarise_column("second", second_scores) | _summarise_column("difference", first_scores - second_scores)
    difference, error = result["difference"], result["difference_se"]
    is_significant = (
        error is not None and abs(difference) > stdtrit(len(first_scores) - 1, SIGNIFICANCE_QUANTILE) * error
    )
    return result | {"better": ("first" if difference > 0 else "second") if is_significant else None}


def _summarise_column(name: str, values: xr.DataArray) -> dict[str, float | None]:
    return compute_mean_and_error(name, torch.tensor(values.to_numpy()))
