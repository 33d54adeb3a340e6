"""A training step of the paper's architecture against plain Pyro: 32 objects, one context view, three 32 px masks."""

import functools

import numpy as np
import pyro
import torch
from plain_pyro import PlainPyroNetwork
from timing import measure_milliseconds

import u3d_pyro as u3d
from u3d_pyro.data.domain import Domain
from u3d_pyro.training.module import TrainingModule


def main() -> None:
    torch.manual_seed(0)
    cameras = u3d.Camera.orbit(360 * torch.rand(32, 3), 70 * torch.rand(32, 3) - 20, (32, 32))
    solids = torch.nn.functional.pad(torch.rand(32, 4, 4, 4) > 0.5, [2] * 6)
    views = u3d.Views(cameras, u3d.march(solids[..., None].float(), cameras).hit)
    batch, reference = u3d.Batch(views[:, :1], views), PlainPyroNetwork()
    module = TrainingModule(u3d.Run.initialise(u3d.PaperImagesConfig(), Domain([], ""), {}))
    pyro.enable_validation(False)
    svi = pyro.infer.SVI(reference.model, reference.guide, pyro.optim.Adam({"lr": 1e-3}), pyro.infer.Trace_ELBO())
    rounds = []
    for _ in range(11):
        u3d_ms = measure_milliseconds(functools.partial(module.train_step, batch), 21)
        reference_ms = measure_milliseconds(functools.partial(svi.step, batch), 3)
        rounds.append([u3d_ms, reference_ms, reference_ms / u3d_ms])
    for name, (u3d_ms, reference_ms, ratio) in zip(
        ("min", "median", "max"), np.quantile(rounds, [0, 0.5, 1], 0), strict=True
    ):
        print(f"{name}: u3d {u3d_ms:.0f} ms; plain Pyro {reference_ms:.0f} ms; ratio {ratio:.1f}")


if __name__ == "__main__":
    main()
