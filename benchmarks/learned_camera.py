"""Held-out depth images from three fixed ones: the learned camera compared with the ray marcher."""

import tyro
from commands import WORK_DIRECTORY
from volume_runs import format_mean, load_dataset, load_run

import u3d_pyro as u3d
from u3d_pyro.utils.indices import subsample_evenly
from u3d_pyro.visualization.tiles import compose_grid, render_view_tiles


def main(split: str = "test", objects: int = 300) -> None:
    data, runs = load_dataset("fixed-views"), {"learned camera": load_run("camera"), "ray marcher": load_run("marcher")}
    for name, run in runs.items():
        scores = u3d.evaluate(run, data.path, split, samples=4, particles=1, objects=objects).scores
        print(
            f"{name}: mask IoU {format_mean(scores['mask_iou'])}, "
            f"depth error {format_mean(scores['foreground_depth_error'], 4)}"
        )
    rows = []
    for index in subsample_evenly(data.split(split), 8)[1::2]:
        views = data.views([index], [range(6)], ("mask", "depth"))[0]
        groups = {"given": views[:3], "held out": views[3:]}
        for name, run in runs.items():
            groups[name] = u3d.expected_views(run, u3d.reconstruct(run, views[:3]), views[3:].cameras)
        rows.append([(name * (not rows), render_view_tiles(group_views)) for name, group_views in groups.items()])
    compose_grid(rows).save(WORK_DIRECTORY / "camera.png")


if __name__ == "__main__":
    tyro.cli(main)
