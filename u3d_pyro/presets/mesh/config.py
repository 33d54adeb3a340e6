"""The configs of `mesh` and `mesh-opengl`."""

from dataclasses import dataclass
from typing import Literal

from u3d_pyro.presets.images.config import SlabConfig
from u3d_pyro.presets.settings import TrainingSettings, require_non_negative, require_positive
from u3d_pyro.structures import Modalities
from u3d_pyro.utils import require

MAX_LEVEL = 6


@dataclass(frozen=True, kw_only=True)
class MeshTrainingSettings(TrainingSettings):
    """The guide, the loss and the black-box gradient estimator of a mesh model."""

    hypotheses: int = 4
    """Mixture components in the guide's posterior over a latent pose."""
    posed_kl_factor: float = 1.0
    """Multiplier of kl_weight with given poses. Larger values make the samples more alike."""
    copies: int = 16
    """Perturbed copies of each mesh that a black box renders to estimate a gradient."""
    jitter: float = 0.05
    """Standard deviation of that perturbation, as a fraction of the mesh's size."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(hypotheses=self.hypotheses, posed_kl_factor=self.posed_kl_factor, jitter=self.jitter)
        require(self.copies >= 2, f"copies must be at least 2, so that each has a baseline, not {self.copies}")


@dataclass(frozen=True, kw_only=True)
class MeshConfig(MeshTrainingSettings, SlabConfig):
    """Learn meshes from images, posed or not."""

    name = "mesh"
    build_module = "u3d_pyro.presets.mesh.build"

    level: int = 3
    """Subdivisions of the icosphere: 2 gives the paper's 162 vertices, and 3 gives 642."""
    form: Literal["offsets", "radii"] = "offsets"
    """Vertices move freely, or as in the paper along fixed rays from the centre."""
    details: bool = True
    """With latent poses: add per-vertex offsets to the spherical harmonics. A black box cannot train them."""
    displacement: bool = True
    """Let the last latent displace the surface smoothly, by as much as the mesh tends to be wrong in training."""
    smoothness: float = 0.1
    """The prior's penalty, in nats, for a right angle between two faces."""
    stray: float = 0.005
    """Outlier probability of a mask pixel."""
    least_noise: float = 0.2
    """Minimum scale of the learned colour and depth noise. Below it, their gradients dominate the mask's."""
    pose: Literal["auto", "given", "latent"] = "auto"
    """Use the cameras' poses, or infer each object's rotation from one image. auto infers if the data has none."""
    renderer: Literal["soft", "pytorch3d", "opengl"] = "soft"
    """The built-in rasteriser, PyTorch3D's, or OpenGL as a black box."""
    writes: int = 3
    batch_size: int = 12
    learning_rate: float = 2.5e-3
    observed_views: tuple[int, int] = (3, 6)
    occlusion: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(least_noise=self.least_noise)
        require_non_negative(smoothness=self.smoothness)
        require(self.level in range(MAX_LEVEL + 1), f"level must be 0 to {MAX_LEVEL}, not {self.level}")
        require(0 < self.stray < 0.5, f"stray must lie between 0 and 0.5, not {self.stray}")

    @property
    def has_level_field(self) -> bool:
        return self.displacement and self.latents > 0 and self.writes > 1

    def infers_poses(self, has_poses: bool) -> bool:
        return not has_poses if self.pose == "auto" else self.pose == "latent"

    def get_kl_factor(self, modalities: Modalities, is_completion: bool) -> float:
        return self.posed_kl_factor if modalities.posed else 1.0

    @property
    def accepts_missing_pixels(self) -> bool:
        return self.occlusion > 0


@dataclass(frozen=True, kw_only=True)
class OpenGLMeshConfig(MeshConfig):
    """Learn meshes through OpenGL, as a black box."""

    name = "mesh-opengl"

    level: int = 2
    details: bool = False
    stray: float = 0.02
    least_noise: float = 0.02
    batch_size: int = 16
    learning_rate: float = 1.2e-3
    renderer: Literal["soft", "pytorch3d", "opengl"] = "opengl"
