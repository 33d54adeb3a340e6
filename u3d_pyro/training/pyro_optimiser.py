"""The optimiser and schedule of `train`, for Pyro's `SVI`."""

from collections.abc import Iterable
from typing import Any

import pyro
from pyro.optim import PyroOptim
from torch import Tensor

from u3d_pyro.presets.base import Preset
from u3d_pyro.training.optimiser import Muon
from u3d_pyro.utils import require


class ScheduledMuon(PyroOptim):
    """Muon and Adam, with gradient clipping and a learning rate that warms up and then decays to zero.

    A step whose gradient is not finite changes no weight.

    Args:
        config: Gives the number of `steps`, the peak `learning_rate`, the `weight_decay`, and the `guide_delay`
            before which parameters named `guide.*` or `*latent_embedding*` do not change.

    Raises:
        InputError: If `config` has no budget in steps. A step beyond that budget raises it too.
    """

    def __init__(self, config: Preset) -> None:
        require(config.steps, "ScheduledMuon needs a config with a budget in steps, over which its schedule runs")
        super().__init__(Muon, {})
        self.config, self.step_count = config, 0
        self.optimiser: Muon | None = None

    def __call__(self, params: Iterable[Tensor], *_: Any, **__: Any) -> None:
        """Update all of `params` together, since their gradient is clipped as a whole."""
        budget_fraction = self.config.get_budget_fraction(self.step_count, seconds=0)
        require(budget_fraction < 1, f"the learning rate is zero after the config's {self.config.steps} steps")
        get_name = pyro.get_param_store().param_name
        parameters = {str(get_name(parameter)): parameter for parameter in params if parameter.numel()}
        if self.optimiser is None:
            self.optimiser = Muon(sorted(parameters.items()), self.config)
            self.optimiser.set_state(self._state_waiting_to_be_consumed)
        unknown = sorted(name for name, value in parameters.items() if self.optimiser.trainable.get(name) is not value)
        require(not unknown, f"this ScheduledMuon began without {', '.join(unknown[:3])}; create one for each model")
        self.optimiser.update(budget_fraction)
        self.step_count += 1

    def get_state(self) -> dict[str, Any]:
        """The number of steps taken, and the momenta by parameter name."""
        tensors = self.optimiser.get_state() if self.optimiser else self._state_waiting_to_be_consumed
        return {"step_count": self.step_count, "tensors": tensors}

    def set_state(self, state_dict: dict[str, Any]) -> None:
        """Continue from a result of `get_state`."""
        self.step_count, self._state_waiting_to_be_consumed = state_dict["step_count"], state_dict["tensors"]
        self.optimiser = None
