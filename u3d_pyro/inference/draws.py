"""Joint samples of the latents and the canvas, from the guide or with some latents fixed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import pyro
import torch
from jaxtyping import Float
from pyro import poutine
from pyro.poutine.trace_struct import Trace
from torch import Tensor

from u3d_pyro.interfaces import Sensor
from u3d_pyro.model import Model
from u3d_pyro.nn.camera_noise import CAMERA_SITE
from u3d_pyro.programs.cache import ForwardCache
from u3d_pyro.programs.parameters import evaluation_mode, freeze_parameters
from u3d_pyro.programs.sites import Program, Site, get_latent_sites
from u3d_pyro.representations.base import Representation
from u3d_pyro.representations.shapes import Shapes
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import Batch
from u3d_pyro.utils import GLOBAL_STATE_LOCK, require

MAX_CHUNK_CELLS = 34 * 32**3  # It bounds the networks' memory, whatever the number of samples.


@dataclass(frozen=True, eq=False)
class Draws:
    """The result of `infer`.

    Attributes:
        model_trace: The model's trace, replayed on the guide's latents.
        guide_trace: The guide's trace.
        representation: What the canvas means.
    """

    model_trace: Trace
    guide_trace: Trace
    representation: Representation

    @property
    def latents(self) -> dict[str, Float[Tensor, "samples objects *event"]]:
        """The value of each latent site."""
        return {name: site["value"] for name, site in get_latent_sites(self.model_trace).items()}

    @property
    def canvas(self) -> Float[Tensor, "samples objects ..."]:
        """The value of the site `canvas`."""
        site: Site = self.model_trace.nodes["canvas"]
        return site["value"].expand(site["fn"].shape())  # With no latents, all samples are one tensor.

    @property
    def level(self) -> Float[Tensor, "samples objects x y z"] | None:
        """The value of the site `level`, at which the canvas is cut; None if the model has no level field."""
        return self.model_trace.nodes["level"]["value"] if "level" in self.model_trace else None

    @property
    def occupancy(self) -> Float[Tensor, "samples objects x y z"]:
        """The probability that each cell is solid: differentiable, and not postprocessed."""
        require(
            self.representation.is_differentiable,
            "this canvas is no voxel grid, and has no differentiable occupancy; `u3d.voxelise` converts meshes",
        )
        return self.representation.to_occupancy(self.canvas)[..., 0]

    def to_shapes(self, index: int = 0) -> Shapes:
        """The samples of the object `index`, in the form that `reconstruct` returns, each at its own `level`."""
        canvases, representation = self.canvas[:, index].detach(), self.representation
        if self.level is None:
            return representation.to_shapes(canvases)
        return representation.to_level_sets(canvases, self.level[:, index].detach())


def infer(
    run: Run, batch: Batch, samples: int = 1, *, fixed: Mapping[str, Tensor] | None = None, guide: Program | None = None
) -> Draws:
    """Sample the latents and the canvas given a batch, differentiably. With nothing observed, they are from the prior.

    Gradients reach the weights, and the context's pixels through the image features, but not through carving or the
    reader's residual. All samples are taken at once, in the module's current mode, and enclosed space is not filled.
    Fixing z_2 does not change how z_1 is sampled: that is exact conditioning under the default prior, and an
    intervention under a learned prior or the guide.

    Args:
        run: The run.
        batch: The objects. It is not validated; `run.admit` does that.
        samples: Samples of each object.
        fixed: Values for some latent sites, each `[objects, ...]` or `[samples, objects, ...]`.
        guide: A guide in place of the run's.

    Returns:
        The samples, and both traces.
    """
    require(samples >= 1, f"samples must be at least 1, not {samples}")
    with GLOBAL_STATE_LOCK, ForwardCache(), pyro.plate("samples", samples, dim=-2):
        with _FixedLatents(fixed or {}, (samples, batch.size)):
            guide_trace = poutine.trace(guide or run.guide).get_trace(batch)
        sites = list(get_latent_sites(guide_trace))
        unknown = [name for name in fixed or {} if name not in sites]
        require(not unknown, f"there is no latent site {', '.join(unknown)}; the sites are {', '.join(sites)}")
        model_trace = poutine.trace(poutine.replay(run.model, guide_trace)).get_trace(batch)
    return Draws(model_trace, guide_trace, run.model.representation)


class _FixedLatents(poutine.messenger.Messenger):
    """Like `poutine.condition`, but the sites stay latent, so that the model can replay them."""

    def __init__(self, values: Mapping[str, Tensor], batch_shape: tuple[int, int]) -> None:
        super().__init__()
        self.values, self.batch_shape = values, batch_shape

    def _pyro_sample(self, msg: Site) -> None:
        if msg["name"] in self.values:
            value, shape = self.values[msg["name"]], (*self.batch_shape, *msg["fn"].event_shape)
            require(
                value.shape in (shape, shape[1:], shape[2:], (1, *shape[1:])),
                f"{msg['name']} takes a value of shape {shape}, {shape[1:]} or {shape[2:]}, not {tuple(value.shape)}",
            )
            msg["value"] = value.expand(shape)


@contextmanager
def inference_context(run: Run) -> Iterator[None]:
    """For many evaluations on one batch in which only the latents change: its images are encoded once."""
    with (
        GLOBAL_STATE_LOCK,
        pyro.validation_enabled(False),
        freeze_parameters(run.networks),
        evaluation_mode(run.networks),
        ForwardCache(encodings_only=True),
    ):
        yield


def sample_sensor(model: Model, sample_count: int) -> Sensor:
    """The likelihood of `[sample_count]` canvases, with any latents of the sensor sampled from their prior."""
    with pyro.plate("samples", sample_count):
        return model.sensor()


def get_chunk_size(run: Run, object_count: int) -> int:
    """The number of samples of each object to take together."""
    return max(1, MAX_CHUNK_CELLS // (object_count * run.resolution**3))


def infer_in_chunks(run: Run, batch: Batch, samples: int, guide: Program | None = None) -> Iterator[Draws]:
    """Any number of samples, in bounded memory. Use it within `inference_context`."""
    chunk_size = get_chunk_size(run, batch.size)
    for start in range(0, samples, chunk_size):
        yield infer(run, batch, min(chunk_size, samples - start), guide=guide)


def interpolate(run: Run, pair: Batch, steps: int = 8) -> Float[Tensor, "steps ..."]:
    """Interpolate linearly between the latents of two objects. A discrete latent switches halfway.

    Args:
        run: A run that was trained with some steps that have no context.
        pair: A batch of two objects, with `observed` and no context.
        steps: Points on the path, including both ends.

    Returns:
        The canvas at each point.
    """
    require(
        pair.size == 2 and pair.observed and not pair.context,
        "interpolate takes a Batch of two objects that are observed, with no context, which latents cannot blend",
    )
    require(steps >= 2, f"steps must be at least 2, not {steps}")
    require(run.has_unconditional_prior, f"{run.name}: was never trained without context, so it cannot interpolate")
    path = {}
    sites = get_latent_sites(infer(run, pair).model_trace)
    sites.pop(CAMERA_SITE, None)
    for name, site in sites.items():
        start, end = site["value"].chunk(2, 1)
        weight = torch.linspace(0, 1, steps, device=start.device).view(-1, *[1] * (start.dim() - 1))
        path[name] = start.where(weight < 0.5, end) if site["fn"].support.is_discrete else start.lerp(end, weight)
    return infer(run, Batch(), steps, fixed=path).canvas[:, 0]
