"""The protocols of the parts of a model and a guide. A part with weights is an `nn.Module`.

`*batch` is any particle dimensions and then objects. A reader's encoding has no particle dimensions.
The type variables tie the parts together: a writer takes the encoding that its model's reader returns, and so on.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, Protocol, TypedDict, TypeVar, overload, runtime_checkable

from jaxtyping import Bool, Float
from pyro.distributions import TorchDistribution
from torch import Tensor

from u3d_pyro.nn.camera_noise import CameraNoise
from u3d_pyro.nn.core import Core, State
from u3d_pyro.nn.level_field import LevelField
from u3d_pyro.representations.base import Representation
from u3d_pyro.structures import Batch, Camera, Context

Encoding = TypeVar("Encoding", bound="ContextEncoding")  # of the context c
Summary = TypeVar("Summary")  # the part of that encoding that each step reads
Canvas = TypeVar("Canvas")  # h_t, in the writer's own form
Observation = TypeVar("Observation")  # the guide's encoding of x
Projected = TypeVar("Projected")  # what a projection returns and a likelihood takes
Input = TypeVar("Input", contravariant=True)
ContextInput = TypeVar("ContextInput", bound=Context, contravariant=True)
Output = TypeVar("Output", covariant=True)


class ContextEncoding(Protocol[Output]):
    @property
    def summary(self) -> Output:
        """What the reader's call takes at each step."""


class ContextReader(Protocol[ContextInput, Output, Input]):
    """`ContextReader[Context, Encoding, Summary]`: reads the context c."""

    size: int  # of e_t

    def encode(self, context: ContextInput | None, objects: int, /) -> Output:
        """Encode c once for a batch of `objects`."""

    def __call__(self, summary: Input, hidden: Float[Tensor, "*batch state"], /) -> Float[Tensor, "*#batch size"]:
        """e_t, from the encoding's `summary` and s_{t-1}."""


class Draft(NamedTuple):
    """One correction of an encoding."""

    kinds: tuple[str, ...]  # of the images to compare with the draft canvas
    min_view_count: int  # An object with fewer views that have a known pixel is not corrected.


@runtime_checkable
class ResidualReader(Protocol[Encoding]):
    """A `ContextReader` of views that also reads where a draft of the canvas disagrees with them."""

    drafts: Sequence[Draft]

    def add_residual(
        self,
        context: Encoding,
        occupancy: Float[Tensor, "objects x y z"],
        residual: Float[Tensor, "objects x y z"],
        is_corrected: Bool[Tensor, " objects"],
        /,
    ) -> Encoding:
        """The corrected encoding, given the draft's `occupancy` and the gradient of the views' log-likelihood."""


class Writer(Protocol[Input, Canvas]):
    """`Writer[Encoding, Canvas]`: builds the canvas."""

    event_dim: int  # of the developed canvas
    latents: int  # the number of elements of each z_t that the LSTM reads

    @property
    def local(self) -> Sequence[int]:
        """For each step, the number of further elements of z_t, which only the writer reads; empty if none."""

    def start(self, context: Input, /) -> Canvas:
        """h_0."""

    def __call__(
        self, t: int, hidden: Float[Tensor, "*batch state"], z: Float[Tensor, "*batch latents"], canvas: Canvas, /
    ) -> Canvas:
        """h_t, from s_t, z_t and h_{t-1}."""

    def develop(self, canvas: Canvas, context: Input, /) -> Float[Tensor, "*batch_and_canvas"]:
        """Decode h_t into the tensor that the projection and the representation take."""


@runtime_checkable
class LitWriter(Protocol):
    """A `Writer` that may shade its colours by a light of each object's own."""

    def compute_light(self, canvas: Any, /) -> Float[Tensor, "*batch 3"] | None:
        """The light's direction times its contrast, from h_t; None if nothing is shaded."""


class FirstPrior(Protocol[Input]):
    """`FirstPrior[Encoding]`."""

    def __call__(self, context: Input, /) -> TorchDistribution:
        """p(z_1 | c), in place of N(0, I)."""


class ShapePrior(Protocol):
    def __call__(self, canvas: Float[Tensor, "*batch_and_canvas"], /) -> Float[Tensor, "*batch"]:
        """A log-factor on each canvas. It is at most zero, so that the ELBO stays a bound."""


class ImageProjection(Protocol[Output]):
    """`ImageProjection[Projected]`. For `check`, the result needs the `hit` and `depth` of a `Rendering`."""

    def __call__(self, canvas: Float[Tensor, "*batch_and_canvas"], cameras: Camera, /) -> Output:
        """The canvas as `[*batch, views]` cameras see it."""


class VolumeProjection(Protocol[Output]):
    """`VolumeProjection[Projected]`."""

    def __call__(self, canvas: Float[Tensor, "*batch_and_canvas"], /) -> Output:
        """The parameters of the likelihood of a volume."""


class ImageLikelihood(Protocol[Input]):
    """`ImageLikelihood[Projected]`: p(mask) p(depth | mask) p(colour | mask).

    An optional attribute `site_scales` maps a kind to the scale of its observed site.
    """

    kinds: tuple[str, ...]  # the kinds of image that it scores, in order

    def __call__(
        self,
        kind: str,
        projected: Input,
        earlier: Mapping[str, Tensor],
        known: Bool[Tensor, "*#batch views height width"] | None,
        /,
    ) -> TorchDistribution:
        """The distribution of one `kind` of image, with batch shape `[*batch, views]`.

        `earlier` holds the images of the earlier kinds. Only `known` pixels count. Its `mean` is the predicted image.
        """


class VolumeLikelihood(Protocol[Input]):
    """`VolumeLikelihood[Projected]`."""

    def __call__(
        self, projected: Input, known: Bool[Tensor, "*#batch x y z"] | None, flip: float, /
    ) -> TorchDistribution:
        """The distribution of the `known` voxels, after noise has inverted each with probability `flip`."""


class ObservationReader(Protocol[Input, Observation]):
    """`ObservationReader[Encoding, Observation]`: the guide's network."""

    def encode(self, batch: Batch, context: Input, /) -> Observation:
        """Encode x once, given the model's encoding of c."""

    def __call__(
        self, t: int, x: Observation, state: State, /
    ) -> tuple[Float[Tensor, "*#batch latents"], Float[Tensor, "*#batch latents"]]:
        """The location and scale of z_t."""


class Projection(Protocol[Output]):
    """How a model calls its projection: with cameras if it observes images, and without if it observes volumes."""

    @overload
    def __call__(self, canvas: Tensor, cameras: Camera, /) -> Output: ...
    @overload
    def __call__(self, canvas: Tensor, /) -> Output: ...


class Sensor(Protocol[Input]):
    """How a model calls its likelihood: as an `ImageLikelihood` or as a `VolumeLikelihood`."""

    @overload
    def __call__(
        self, kind: str, projected: Input, earlier: Mapping[str, Tensor], known: Tensor | None, /
    ) -> TorchDistribution: ...
    @overload
    def __call__(self, projected: Input, known: Tensor | None, flip: float, /) -> TorchDistribution: ...


class Likelihood(Sensor[Input], Protocol[Input]):
    kinds: tuple[str, ...]  # only for images


class Parts(TypedDict):
    """The arguments of `Model`. The type variables are checked there."""

    reader: ContextReader[Any, Any, Any]
    core: Core
    writer: Writer[Any, Any]
    projection: ImageProjection[Any] | VolumeProjection[Any]
    likelihood: ImageLikelihood[Any] | VolumeLikelihood[Any]
    first_prior: NotRequired[FirstPrior[Any]]
    shape_prior: NotRequired[ShapePrior]
    representation: NotRequired[Representation]
    level_field: NotRequired[LevelField]
    camera_noise: NotRequired[CameraNoise]
