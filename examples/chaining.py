"""Classify objects from one image, by chaining a small network onto the inferred latents and occupancy.

The call is differentiable, so the labels also tune the model.
"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

import u3d_pyro as u3d


def main(run: Path, data: Path, /, steps: int = 300) -> None:
    loaded, dataset = u3d.load(run), u3d.Dataset(data)
    classes, labels = np.unique(dataset.labels, return_inverse=True)
    if len(classes) < 2:
        raise SystemExit(f"{data}: has no labels to learn")

    def features(objects: np.ndarray) -> Tensor:
        views = dataset.views(objects, np.array([[0]]))
        draws = u3d.infer(loaded, u3d.Batch(context=views, observed=views))
        coarse = F.adaptive_avg_pool3d(draws.occupancy[0], 8).flatten(1)
        return torch.cat([coarse, *[0.1 * z[0] for z in draws.latents.values()]], 1)

    train, test = dataset.split("train"), dataset.fresh("test")[0]
    classifier = nn.Sequential(nn.Linear(features(train[:1]).shape[1], 128), nn.ReLU(), nn.Linear(128, len(classes)))
    groups = [{"params": classifier.parameters()}, {"params": loaded.model.parameters(), "lr": 2e-5}]
    optimiser, random = torch.optim.Adam(groups, 3e-3), np.random.default_rng(0)
    for _ in range(steps):
        objects = random.choice(train, 16)
        optimiser.zero_grad()
        F.cross_entropy(classifier(features(objects)), torch.from_numpy(labels[objects])).backward()
        optimiser.step()

    with torch.no_grad():
        guesses = [classifier(features(part)).argmax(1) for part in np.array_split(test, len(test) // 32 + 1)]
    print(f"Accuracy on {len(test)} test objects: {np.mean(torch.cat(guesses).numpy() == labels[test]):.1%}")


if __name__ == "__main__":
    tyro.cli(main)
