import gzip
import itertools
import struct

import numpy as np
import pytest
import torch
from helpers import make_asymmetric_solid
from scipy import ndimage

import u3d_pyro as u3d
from u3d_pyro.data.samplers.augmentation import apply_random_symmetry
from u3d_pyro.data.synthetic.necker import CORNERS, voxelise_wireframe

VIEWS_ONLY_SETTINGS = {"context_views": (0, 0, 1), "labelled": 0, "incomplete": 0, "noisy": 0}


def write_mnist(directory, extension=""):
    """Write IDX files in which each digit is a 6 × 12 rectangle of value 128, with a border of value 127."""
    directory.mkdir()
    image = np.zeros((28, 28), np.uint8)
    image[9:19, 6:22], image[11:17, 8:20] = 127, 128
    for prefix, count in (("train", 12), ("t10k", 4)):
        for name, content in {
            "images-idx3": struct.pack(">4I", 0x803, count, 28, 28) + image.tobytes() * count,
            "labels-idx1": struct.pack(">2I", 0x801, count) + bytes(k % 3 for k in range(count)),
        }.items():
            (directory / f"{prefix}-{name}-ubyte{extension}").write_bytes(
                gzip.compress(content) if extension else content
            )
    return directory


def test_an_upright_necker_cube_has_twelve_edges_one_voxel_thick():
    solid = voxelise_wireframe(CORNERS + 0.25)
    assert solid.sum() == 8 + 12 * 9
    assert np.ptp(np.argwhere(solid), axis=0).tolist() == [10, 10, 10]


def test_necker_cubes_are_connected_centred_and_differently_rotated(run_command):
    run_command("data make necker --out cubes.h5 --objects 20")
    volumes = u3d.Dataset("cubes.h5").volumes(range(20)).numpy()
    assert volumes.shape == (20, 40, 40, 40)
    assert len(np.unique(volumes, axis=0)) == 20
    for solid in volumes:
        radii = np.linalg.norm(np.argwhere(solid) - 19.5, axis=1)
        assert ndimage.label(solid, np.ones((3, 3, 3)))[1] == 1
        assert 70 < solid.sum() < 130
        assert 50**0.5 - 0.9 < radii.min() < radii.max() < 75**0.5 + 0.9


@pytest.mark.parametrize("extension", ["", ".gz"])
def test_digits_keep_their_size_and_are_four_voxels_deep(tmp_path, run_command, extension):
    run_command(f"data make mnist3d --mnist {write_mnist(tmp_path / 'idx', extension)} --out digits.h5")
    dataset = u3d.Dataset("digits.h5")
    assert list(dataset.labels[dataset.split("test")]) == ["0", "1", "2", "0"]
    for solid in dataset.volumes(range(16)).numpy():
        cells = np.argwhere(solid) - 14.5
        assert np.abs(cells.mean(0)).max() < 4.3
        np.testing.assert_allclose(np.sqrt(12 * np.linalg.eigvalsh(np.cov(cells.T))), [4, 6, 12], atol=0.5)


def test_digit_poses_are_resampled_in_training_even_after_rendering(tmp_path):
    u3d.make_mnist3d(write_mnist(tmp_path / "idx"), tmp_path / "digits.h5")
    path = u3d.render_dataset(tmp_path / "digits.h5", tmp_path / "views.h5", views=2, size=16).path
    batches = itertools.islice(u3d.training_batches(path, u3d.VolumesConfig(**VIEWS_ONLY_SETTINGS, batch_size=11)), 3)
    assert len(torch.cat([batch.observed.solid for batch in batches]).flatten(1).unique(dim=0)) == 33


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda file: file.unlink(), "contains no t10k-images"),
        (lambda file: file.write_bytes(file.read_bytes()[:-5]), "t10k-images.*header says"),
        (lambda file: file.write_bytes(b"<html>"), "t10k-images.*not an IDX file"),
        (lambda file: file.write_bytes(file.read_bytes()[:9]), "t10k-images.*cannot be read"),
    ],
)
def test_invalid_idx_file_is_reported(tmp_path, corrupt, message):
    corrupt(write_mnist(tmp_path / "idx") / "t10k-images-idx3-ubyte")
    with pytest.raises(u3d.InputError, match=message):
        u3d.make_mnist3d(tmp_path / "idx", tmp_path / "digits.h5")


def test_the_real_mnist_files_open(real_data, tmp_path):
    dataset = u3d.make_mnist3d(real_data / "mnist", tmp_path / "digits.h5", objects=140)
    assert (len(dataset.split("test")), len(set(dataset.labels))) == (20, 10)


@pytest.mark.parametrize(
    ("rotate", "mirror", "count"),
    [("none", False, 1), ("none", True, 4), ("upright", False, 4), ("any", False, 24), ("any", True, 48)],
)
def test_augmentation_covers_each_symmetry_of_the_grid(rotate, mirror, count):
    generator = np.random.default_rng(0)
    variants = {
        apply_random_symmetry(make_asymmetric_solid(), rotate, mirror, generator).numpy().tobytes() for _ in range(600)
    }
    assert len(variants) == count
    assert (make_asymmetric_solid().flip(0).numpy().tobytes() in variants) == mirror


@pytest.mark.parametrize("rotate", ["none", "any"])
def test_context_views_match_the_augmented_volume(data, rotate):
    batch = next(u3d.training_batches(data, u3d.VolumesConfig(**VIEWS_ONLY_SETTINGS, rotate=rotate)))
    for index, solid in enumerate(batch.observed.solid):
        assert torch.equal(u3d.cast(solid, batch.context.cameras[index]).mask, batch.context.mask[index])


def test_fixed_context_uses_the_first_views_and_excludes_them_from_targets(solids, tmp_path):
    path = u3d.render_dataset(solids, tmp_path / "views.h5", views=13, fixed=3, size=8).path
    batch = next(u3d.training_batches(path, u3d.LearnedCameraConfig()))
    torch.testing.assert_close(batch.context.cameras.position, 4 * torch.eye(3).expand(4, 3, 3), atol=1e-5, rtol=0)
    assert batch.observed.cameras.shape == (4, 10)
    assert torch.cdist(batch.observed.cameras.position, batch.context.cameras.position).min() > 1e-3
