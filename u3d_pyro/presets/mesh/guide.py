"""A guide with a multimodal posterior, since one image can be consistent with very different poses.

The mixture has no weights, so its gradient is pathwise under every objective.
"""

from pyro.distributions import TorchDistribution

from u3d_pyro.distributions.mixture import GaussianMixture
from u3d_pyro.guide import Guide
from u3d_pyro.nn.core import State
from u3d_pyro.presets.mesh.pose_reader import ImageEncoding, PoseReader


class PoseGuide(Guide):
    """The guide for latent poses. z_1, which contains the pose, has a mixture posterior with `hypotheses` components.

    Later steps are conditioned on the sampled pose.

    Args:
        model: The model, whose steps the guide shares.
        reader: The result of `default_reader` for a mesh preset with latent poses.
    """

    reader: PoseReader

    def posterior(self, t: int, x: ImageEncoding, state: State) -> TorchDistribution:
        """Create the posterior of one step.

        Args:
            t: The step, from 1.
            x: The output of `encode`.
            state: The state after step `t - 1`.

        Returns:
            An equally weighted Gaussian mixture for z_1, and a diagonal Gaussian for later steps.
        """
        return GaussianMixture(*self.reader.predict_hypotheses(x)) if t == 1 else super().posterior(t, x, state)
