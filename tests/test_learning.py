"""Short training runs must beat, on held-out objects, the best predictor that ignores its input."""

import itertools

import numpy as np
import pytest
import torch
from torch.distributions import Bernoulli

import u3d_pyro as u3d

RESOLUTION, TRAIN_COUNT, TEST_COUNT = 16, 90, 12
CONTEXT_VIEW_COUNT = 3
IMAGE_SETTINGS = {
    "resolution": RESOLUTION,
    "writes": 2,
    "latents": 2,
    "state": 32,
    "width": 8,
    "batch_size": 6,
    "colour": False,
    "context_views": (0, 0, 0, 1),
    "observed_views": (3, 3),
    "fixed_context": True,
    "occlusion": 0.0,
    "learning_rate": 1e-2,
}


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    """Distinct off-centre bars along x, y or z, which no single mean shape fits."""
    extents = list(itertools.product((0, 1), (14, 15, 16), (2, 3), (8, 9, 10), (7, 8), (13, 14, 15)))
    distinct_extents = np.random.default_rng(0).choice(extents, TRAIN_COUNT + TEST_COUNT, replace=False)
    items = []
    for index, (x_start, x_stop, y_start, y_stop, z_start, z_stop) in enumerate(distinct_extents):
        volume = torch.zeros([RESOLUTION] * 3, dtype=torch.bool)
        volume[x_start:x_stop, y_start:y_stop, z_start:z_stop] = True
        volume = volume.permute(*np.roll([0, 1, 2], index))
        items.append(u3d.Item(f"bar{index}", "train" if index < TRAIN_COUNT else "test", "", volume, identity=index))
    path = u3d.write_dataset(tmp_path_factory.mktemp("bars") / "volumes.h5", items).path
    return u3d.render_dataset(path, path.with_name("views.h5"), views=8, fixed=CONTEXT_VIEW_COUNT, size=16)


def compute_mask_error(bars, predict_masks):
    """The mean squared error on test objects of `predict_masks(context, cameras)`."""
    pairs = (
        (views[:CONTEXT_VIEW_COUNT], views[CONTEXT_VIEW_COUNT:])
        for views in (bars.item(index).views for index in bars.split("test"))
    )
    return np.mean([(predict_masks(context, x.cameras) - x.mask).square().mean() for context, x in pairs])


@pytest.fixture(scope="module")
def baseline_error(bars):
    volumes = bars.volumes(bars.split("train"))[..., None].float()
    return compute_mask_error(bars, lambda _, cameras: u3d.march(volumes, cameras).hit.mean(0))


@pytest.mark.parametrize(
    "config",
    [
        u3d.LearnedCameraConfig(**IMAGE_SETTINGS, features=4, steps=150),
        u3d.PaperImagesConfig(**IMAGE_SETTINGS, patch=4, steps=90),
        u3d.PaperCameraConfig(**IMAGE_SETTINGS, features=4, patch=4, steps=150),
    ],
    ids=lambda config: config.name,
)
def test_predicted_masks_beat_the_mean_training_mask_from_the_same_camera(config, bars, baseline_error, tmp_path):
    run = u3d.train(bars.path, tmp_path / "run", config)

    def predict_masks(context, cameras):
        return u3d.expected_views(run, u3d.reconstruct(run, context, 4), cameras).mask

    assert compute_mask_error(bars, predict_masks) < 0.7 * baseline_error


def test_paper_volumes_bound_beats_independent_voxel_probabilities(bars, tmp_path):
    config = u3d.PaperVolumesConfig(
        writes=2,
        latents=4,
        state=32,
        batch_size=8,
        steps=80,
        learning_rate=1.5e-2,
        context_views=(1,),
        labelled=0,
        incomplete=0,
        noisy=0,
    )
    run = u3d.train(bars.path, tmp_path / "run", config)
    train_volumes, test_volumes = (bars.volumes(bars.split(split)) for split in ("train", "test"))
    baseline = Bernoulli(train_volumes.float().mean(0))
    baseline_nll = -baseline.log_prob(test_volumes.float()).sum((1, 2, 3)).mean()
    neg_elbo = u3d.bounds(run, u3d.Batch(observed=u3d.Voxels(test_volumes)), 8)["neg_elbo"].mean()
    assert neg_elbo < 0.5 * baseline_nll
