"""Queries on the sites of a trace. None depends on a site's name."""

from collections.abc import Callable
from typing import Any

from pyro.distributions import Unit
from pyro.poutine.trace_struct import Trace
from pyro.poutine.util import site_is_subsample

Program = Callable[..., object]  # a model or a guide, possibly wrapped in effect handlers
Site = Any  # Pyro's `Message`, whose every field is declared optional


def get_random_sites(trace: Trace) -> dict[str, Site]:
    """The sites with a density, latent or observed."""
    nodes: dict[str, Site] = trace.nodes
    return {
        name: site
        for name, site in nodes.items()
        if site["type"] == "sample" and not site_is_subsample(site) and not site["infer"].get("_deterministic")
    }


def get_latent_sites(trace: Trace) -> dict[str, Site]:
    return {name: site for name, site in get_random_sites(trace).items() if not site["is_observed"]}


def is_factor(site: Site) -> bool:
    """Whether `pyro.factor` made the site."""
    return isinstance(site["fn"], Unit)
