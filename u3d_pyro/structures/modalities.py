"""The kinds of data that a model is built for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Modalities:
    """The data that a model reads and scores, in addition to masks.

    Args:
        depth: Whether there are depth images.
        colours: The number of colour channels: 0, 1 for grey, or 3 for RGB.
        resolution: The volumes' resolution, for a preset that trains on volumes; otherwise 0.
        classes: The number of class labels.
        posed: False if each object's rotation is latent.
        painted: Whether the albedo and lights are those of the painted primitives.
        smooth: Whether the canvas is interpolated, as opposed to made of cubes.
        camera_errors: For rough cameras, the typical errors of a silhouette's centre and half width, in world units.
            Each view's camera then has a latent correction.
    """

    depth: bool = False
    colours: int = 0
    resolution: int = 0
    classes: int = 0
    posed: bool = True
    painted: bool = False
    smooth: bool = False
    camera_errors: tuple[float, ...] = ()

    @property
    def kinds(self) -> tuple[str, ...]:
        """The image kinds in use, as accepted by `Views.pixels`."""
        return ("mask",) + ("depth",) * self.depth + ("colour",) * bool(self.colours)
