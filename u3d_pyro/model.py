"""The generative process of Rezende et al. 2016. Given a context c, for t = 1..T:

    z_t ~ N(0, I)
    e_t = read(c, s_{t-1})
    s_t = state(s_{t-1}, z_t, e_t)
    h_t = write(s_t, z_t, h_{t-1})

and then x ~ p(x | project(h_T)). Unlike the paper's, the write also takes z_t, so that latents can be spatial.
A canvas of occupancies stands for the solid {h_T > level}, where the level is a smooth random field of z_T.
"""

from typing import Any, Generic, cast

import pyro
import pyro.distributions as dist
import torch
from jaxtyping import Float
from pyro import poutine
from torch import Tensor

from u3d_pyro.interfaces import (
    Canvas,
    ContextReader,
    Draft,
    Encoding,
    FirstPrior,
    ImageLikelihood,
    ImageProjection,
    Likelihood,
    LitWriter,
    Projected,
    Projection,
    ResidualReader,
    Sensor,
    ShapePrior,
    Summary,
    VolumeLikelihood,
    VolumeProjection,
    Writer,
)
from u3d_pyro.likelihoods.prediction import compute_mean
from u3d_pyro.likelihoods.scoring import compute_residual
from u3d_pyro.nn.camera_noise import CAMERA_SITE, CameraNoise
from u3d_pyro.nn.core import Core, State
from u3d_pyro.nn.level_field import LevelField, standardise
from u3d_pyro.programs.cache import cacheable
from u3d_pyro.programs.parameters import ProgramModule
from u3d_pyro.renderers.march import march
from u3d_pyro.representations.base import Representation
from u3d_pyro.representations.voxels import OccupancyGrid
from u3d_pyro.structures import Batch, Camera, Views, Voxels
from u3d_pyro.utils import fork_seeded_rng


class Model(ProgramModule, Generic[Encoding, Summary, Canvas, Projected]):
    """p(z, x | c), as a Pyro program. A variant swaps a part, or overrides `prior` or `sensor`.

    Args:
        reader: Encodes c, and gives e_t.
        core: Gives s_t.
        writer: Gives h_t, and develops it into the canvas.
        projection: Maps the canvas to what the likelihood takes.
        likelihood: Gives the distribution of x.
        first_prior: p(z_1 | c), in place of N(0, I).
        shape_prior: A log-factor on the canvas.
        representation: What the canvas means. If it is omitted, `build` sets the preset's.
        level_field: Maps z_T to the level at which the canvas is cut into one solid.
        camera_noise: Corrects each observed view's camera by the latent site `camera`.
    """

    param_prefix = "model"

    def __init__(
        self,
        reader: ContextReader[Any, Encoding, Summary],
        core: Core,
        writer: Writer[Encoding, Canvas],
        projection: ImageProjection[Projected] | VolumeProjection[Projected],
        likelihood: ImageLikelihood[Projected] | VolumeLikelihood[Projected],
        first_prior: FirstPrior[Encoding] | None = None,
        shape_prior: ShapePrior | None = None,
        representation: Representation | None = None,
        level_field: LevelField | None = None,
        camera_noise: CameraNoise | None = None,
    ) -> None:
        super().__init__()
        self.reader, self.core, self.writer = reader, core, writer
        self.projection = cast(Projection[Projected], projection)
        self.likelihood = cast(Likelihood[Projected], likelihood)
        self.first_prior, self.shape_prior, self.level_field = first_prior, shape_prior, level_field
        self.camera_noise = camera_noise
        if representation is not None:
            self.representation = representation

    def forward(self, batch: Batch, every_step: bool = False) -> Float[Tensor, "*batch_and_canvas"]:
        """Score `batch.observed`, sample images for `batch.query`, and return the canvas.

        With `every_step`, the sites `canvas_1` .. `canvas_T` record the canvas after each write.
        """
        with pyro.plate("objects", batch.size, dim=-1):
            state = self.start(batch)
            for t in self.core.steps:
                z = pyro.sample(f"z_{t}", prior := self.prior(t, state))
                state = self.step(t, state, z)
                if every_step:
                    pyro.deterministic(f"canvas_{t}", self.develop(state), event_dim=self.writer.event_dim)
            canvas = pyro.deterministic("canvas", self.develop(state), event_dim=self.writer.event_dim)
            if isinstance(self.writer, LitWriter) and (light := self.writer.compute_light(state.canvas)) is not None:
                pyro.deterministic("light", light, event_dim=1)
            level = None
            if self.level_field and self.level_step in self.core.steps:
                level = pyro.deterministic("level", self.level_field(standardise(z, prior)), event_dim=3)
            if self.shape_prior:
                pyro.factor("shape_prior", self.shape_prior(canvas))
            likelihood = self.sensor()
            if isinstance(x := batch.observed, Voxels):
                pyro.sample("x", likelihood(self.projection(canvas), x.known, x.flip), obs=x.values)
            elif x:
                self.observe(likelihood, canvas, x)
            if batch.query:
                self.sample_query_views(likelihood, canvas, batch.query, level)
        return canvas

    @property
    def level_step(self) -> int | None:
        """The step whose z_t gives the level field and nothing else: the last of several, if there is such a field."""
        return self.core.step_count if self.level_field and self.core.step_count > 1 else None

    @cacheable
    def start(self, batch: Batch) -> State[Encoding, Canvas]:
        """Encode `batch.context`, and return the state before the first write."""
        context = self.reader.encode(batch.context, batch.size)
        if isinstance(batch.context, Views) and isinstance(self.reader, ResidualReader):
            for draft in self.reader.drafts:
                context = self._correct_by_draft(self.reader, context, batch.context, draft)
        return self._create_state(context, batch.size)

    def prior(self, t: int, state: State[Encoding, Canvas]) -> dist.TorchDistribution:
        """The distribution of z_t, given the state after t - 1 writes."""
        if t == 1 and self.first_prior:
            return self.first_prior(state.context)
        loc = state.hidden.new_zeros(self.core.latents_at(t))
        return dist.Normal(loc, loc + 1).to_event(1)

    @cacheable
    def step(
        self, t: int, state: State[Encoding, Canvas], z: Float[Tensor, "*batch latents"]
    ) -> State[Encoding, Canvas]:
        """The state after write t, from the state before it and z_t."""
        z = torch.zeros_like(z) if t == self.level_step else z
        e = self.reader(state.context.summary, state.hidden)
        s, cell = self.core(state, z, e)
        return State(state.context, s, cell, self.writer(t, s, z, state.canvas))

    @cacheable
    def develop(self, state: State[Encoding, Canvas]) -> Float[Tensor, "*batch_and_canvas"]:
        """The canvas that the state's h_t decodes to."""
        return self.writer.develop(state.canvas, state.context)

    def sensor(self) -> Sensor[Projected]:
        """The likelihood for one sample. An override may sample latents of the camera, such as its noise."""
        return self.likelihood

    def observe(self, likelihood: Sensor[Projected], canvas: Tensor, views: Views) -> None:
        """Score each kind of image in `views` at an observed site, scaled by any `site_scales` of the likelihood."""
        cameras = views.cameras
        if self.camera_noise:
            cameras = self.camera_noise(cameras, pyro.sample(CAMERA_SITE, self.camera_noise.prior(cameras.shape[-1])))
        projected, kinds = self.projection(canvas, cameras), self.likelihood.kinds
        images: dict[str, Tensor] = {}
        site_scales = getattr(self.likelihood, "site_scales", {})
        for kind in kinds:
            distribution = likelihood(kind, projected, images, views.known).to_event(1)
            with poutine.scale(scale=site_scales.get(kind, 1.0)):
                images[kind] = pyro.sample(f"x_{kind}" if len(kinds) > 1 else "x", distribution, obs=views.pixels(kind))

    def sample_query_views(
        self, likelihood: Sensor[Projected], canvas: Tensor, cameras: Camera, level: Tensor | None = None
    ) -> None:
        """Sample images for `cameras`: of the solid, given a `level`. The sites are deterministic, and in no bound."""
        projected = self.projection(canvas, cameras) if level is None else self.project_solid(canvas, level, cameras)
        images: dict[str, Tensor] = {}
        for kind in self.likelihood.kinds:
            distribution = likelihood(kind, projected, images, None).to_event(1)
            image = compute_mean(distribution) if kind == "mask" and level is not None else distribution.sample()
            images[kind] = pyro.deterministic(f"query_{kind}", image, event_dim=distribution.event_dim)

    def project_solid(self, canvas: Tensor, level: Float[Tensor, "*batch x y z"], cameras: Camera) -> Projected:
        """Project the solid that is cut from `canvas` at `level`."""
        representation = self._get_representation()
        project = self.projection if representation.cuts_to_canvas else self._project_grid
        return project(representation.cut(canvas, level), cameras)

    def _create_state(self, context: Encoding, objects: int) -> State[Encoding, Canvas]:
        return State(context, *self.core.start(objects), self.writer.start(context))

    def _correct_by_draft(
        self, reader: ResidualReader[Encoding], context: Encoding, views: Views, draft: Draft
    ) -> Encoding:
        kinds = [kind for kind in self.likelihood.kinds if kind in draft.kinds]
        if not kinds or views.cameras.shape[-1] < draft.min_view_count:
            return context
        grid = self._write_draft(self._create_state(context, len(views.mask)))
        grid, is_smooth = grid if "colour" in kinds else grid[..., :1], self._get_representation().is_smooth
        residual = compute_residual(self.likelihood, kinds, self._project_grid, grid, views, is_smooth)
        is_corrected = views.view_weights.count_nonzero(-1) >= draft.min_view_count
        return reader.add_residual(context, grid[..., 0], residual, is_corrected)

    def _write_draft(self, state: State[Encoding, Canvas]) -> Float[Tensor, "objects x y z channels"]:
        """The grid with every z_t at zero. It depends on the context alone, even if a step has sites or dropout."""
        with torch.no_grad(), poutine.block(), fork_seeded_rng(0):
            for t in self.core.steps:
                state = self.step(t, state, state.hidden.new_zeros(len(state.hidden), self.core.latents_at(t)))
            return self._get_representation().to_occupancy(self.develop(state))

    def _get_representation(self) -> Representation:
        """The canvas is taken to be an occupancy grid until `build` sets a representation."""
        return self.representation if hasattr(self, "representation") else OccupancyGrid()

    def _project_grid(self, voxels: Float[Tensor, "*batch x y z channels"], cameras: Camera) -> Projected:
        if isinstance(representation := self._get_representation(), OccupancyGrid):
            return self.projection(voxels, cameras)
        return cast(Projected, march(voxels, cameras, representation.is_smooth))
