"""The plots in a check's report."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from u3d_pyro.evaluation.metrics import INTERVAL_PROBABILITY, VIEW_COUNT_SUFFIXES
from u3d_pyro.evaluation.summary import MAX_RELIABLE_PARETO_K

BLUE, ORANGE, GREY = "#3b74b8", "#d9822b", "#777777"
MAX_COLUMN_COUNT = 3


def _create_panels(*titles: str) -> tuple[Figure, list[Axes]]:
    column_count = min(len(titles), MAX_COLUMN_COUNT)
    row_count = math.ceil(len(titles) / column_count)
    width, height = max(3.3 * column_count, 5), 2.6 * row_count
    figure = Figure((width, height))
    # Margins are fixed, in inches, since a layout engine takes as long as the drawing.
    figure.subplots_adjust(0.65 / width, 0.5 / height, 1 - 0.2 / width, 1 - 0.3 / height, wspace=0.25, hspace=0.5)
    panels = [figure.add_subplot(row_count, column_count, index + 1) for index in range(len(titles))]
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title, fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def plot_p_values(check: xr.DataTree, summary: Mapping[str, Any]) -> Figure:
    figure, panels = _create_panels(*summary["statistics"])
    for axes, name in zip(panels, summary["statistics"], strict=True):
        for view_count, colour in ((1, ORANGE), (3, BLUE)):
            values = check["p_value"].to_dataset()[name].sel(given=view_count).to_numpy()
            label = "1 view" if view_count == 1 else f"{view_count} views"
            density, edges = np.histogram(values[~np.isnan(values)], 20, (0, 1), density=True)
            axes.stairs(density, edges, color=colour, linewidth=1.5, label=label)
        axes.axhline(1, color=GREY, linestyle="--")
        axes.set_xlabel("P(draw > observed)")
    panels[0].set_ylabel("density")
    panels[0].legend(frameon=False, loc="upper center")
    return figure


def plot_coverage(check: xr.DataTree, summary: Mapping[str, Any]) -> Figure:
    figure, (coverage, spread) = _create_panels("coverage of 90% intervals", "standard deviation, relative to 1 view")
    for name in summary["statistics"]:
        keys = [f"{name}_coverage{suffix}" for suffix in VIEW_COUNT_SUFFIXES.values()]
        means, errors = [summary[key] or 0 for key in keys], [summary[f"{key}_se"] or 0 for key in keys]
        coverage.errorbar(list(VIEW_COUNT_SUFFIXES), means, errors, marker="o", label=name)
        stds = np.array([summary[f"{name}_spread{suffix}"] for suffix in VIEW_COUNT_SUFFIXES.values()], float)
        spread.plot(list(VIEW_COUNT_SUFFIXES), stds / (stds[0] or np.nan), marker="o", label=name)
    coverage.axhline(INTERVAL_PROBABILITY, color=GREY, linestyle="--")
    coverage.set_ylim(0, 1.03)
    spread.set_ylim(bottom=0)
    spread.legend(frameon=False, loc="lower left")
    for axes in (coverage, spread):
        axes.set(xticks=list(VIEW_COUNT_SUFFIXES), xlabel="input views")
    return figure


def plot_calibration(check: xr.DataTree, summary: Mapping[str, Any]) -> Figure:
    figure, (curve, counts) = _create_panels("observed foreground frequency", "pixels per bin")
    bins = check["calibration"].to_dataset().sum("object").sel(region="all")
    bins = bins.where(bins["pixels"] > 0, drop=True)
    probability = bins["predicted"] / bins["pixels"]
    curve.plot([0, 1], [0, 1], color=GREY, linestyle="--")
    curve.plot(probability, bins["hits"] / bins["pixels"], marker="o", color=BLUE)
    counts.bar(probability, bins["pixels"], 0.04, color=BLUE, log=True)
    for axes in (curve, counts):
        axes.set_xlabel("predicted probability")
    return figure


def plot_sites(check: xr.DataTree, summary: Mapping[str, Any]) -> Figure:
    sites, titles = summary["sites"], {"kl": "KL from the prior, nats per object"}
    if "site_effects" in check:
        titles["effect"] = "change of shape, 1 − IoU"
    figure, panels = _create_panels(*titles.values())
    if has_rotated_labels := len(sites) > 8:
        figure.set_layout_engine("constrained")
    for axes, prefix in zip(panels, titles, strict=True):
        means, errors = ([summary.get(f"{prefix}_{site}{end}") or 0 for site in sites] for end in ("", "_se"))
        axes.bar(range(len(sites)), means, yerr=errors, color=BLUE)
        axes.set_xticks(range(len(sites)), sites, parse_math=False, rotation=90 * has_rotated_labels)
    return figure


def plot_pareto_k(check: xr.DataTree, summary: Mapping[str, Any]) -> Figure:
    figure, (axes,) = _create_panels("Pareto k of each object's importance weights")
    figure.set_layout_engine("constrained")  # The width of its tick labels varies.
    k = np.sort(check["scores"].to_dataset()["pareto_k"].to_numpy().clip(max=100))
    axes.scatter(np.arange(len(k)), k, 12, np.where(k > MAX_RELIABLE_PARETO_K, ORANGE, BLUE))
    axes.axhline(MAX_RELIABLE_PARETO_K, color=GREY, linestyle="--")
    axes.set(yscale="symlog", xlabel="objects, sorted by k")
    axes.set_ylim(bottom=min(0, *k))
    return figure


PLOTS = {
    plot.__name__.removeprefix("plot_"): plot
    for plot in (plot_p_values, plot_coverage, plot_calibration, plot_sites, plot_pareto_k)
}
