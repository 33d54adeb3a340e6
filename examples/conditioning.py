"""Ways to ask a trained run about shape. Each answer is saved as a mesh."""

from dataclasses import replace
from pathlib import Path

import pyro
import torch
import tyro

import u3d_pyro as u3d


@torch.no_grad()
def main(run: Path, data: Path, out: Path, /, steps: int = 50) -> None:
    loaded, dataset = u3d.load(run), u3d.Dataset(data)
    first, second = (dataset.item(index).views for index in (0, len(dataset) - 1))
    one_view, answers = u3d.Batch(context=first[None, :1]), {}

    # Fix z_1 and sample the rest: with Pyro's own handler, or with a helper that refuses a misspelt site.
    z_1 = u3d.infer(loaded, one_view).latents["z_1"][0]
    answers["fixed"] = pyro.poutine.condition(loaded.model, {"z_1": z_1})(one_view)[0, ..., 0]
    answers["fixed_again"] = u3d.infer(loaded, one_view, fixed={"z_1": z_1}).occupancy[0, 0]

    pair = u3d.Batch(observed=u3d.Views.join([first[None, :4], second[None, :4]]))
    for step, canvas in enumerate(u3d.interpolate(loaded, pair, steps=5)):
        answers[f"between_{step}"] = canvas[..., 0]

    answers["all_views"] = u3d.reconstruct(loaded, first).occupancy
    left = torch.arange(first.cameras.size[1]) < first.cameras.size[1] // 2
    answers["left_half"] = u3d.reconstruct(loaded, replace(first, known=left.expand_as(first.mask))[:1]).occupancy
    answers["refined"] = u3d.reconstruct(loaded, first[:3], refine=steps).occupancy

    chain = u3d.nuts(
        loaded, replace(one_view, observed=first[None, 1:3]), samples=steps, warmup=steps, max_tree_depth=4
    )
    answers["nuts"] = u3d.infer(loaded, one_view, steps, fixed=chain.get_samples()).occupancy.mean(0)[0]

    out.mkdir(parents=True)
    for name, occupancy in answers.items():
        print(f"{name}: {(occupancy > 0.5).sum()} solid cells")
        u3d.to_mesh(occupancy).export(out / f"{name}.ply")


if __name__ == "__main__":
    tyro.cli(main)
