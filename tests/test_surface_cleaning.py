import numpy as np
import pytest
import torch
from helpers import make_asymmetric_solid
from scipy.ndimage import gaussian_filter

import u3d_pyro as u3d
from u3d_pyro.geometry.grid import get_cell_centres


def test_smoothing_recovers_the_normals_and_volume_of_an_ellipsoid():
    radii = np.array([0.9, 0.55, 0.7])
    solid = torch.from_numpy(np.linalg.norm(get_cell_centres(32).T.numpy() / radii, axis=1) < 1).view(32, 32, 32)

    def measure_normal_error(mesh):
        expected = mesh.triangles_center / radii**2
        cosines = (mesh.face_normals * expected).sum(1) / np.linalg.norm(expected, axis=1)
        return np.average(np.degrees(np.arccos(cosines.clip(-1, 1))), weights=mesh.area_faces)

    smoothed = u3d.to_mesh(solid)
    assert measure_normal_error(smoothed) < 7 < 15 < measure_normal_error(u3d.to_mesh(solid, raw=True))
    assert smoothed.volume == pytest.approx(4 / 3 * np.pi * radii.prod(), rel=0.02)


def test_boxes_keep_their_faces_and_thin_slanted_plates_their_volume():
    x, y, z = torch.meshgrid(*[torch.arange(32)] * 3, indexing="ij")
    for solid in (make_asymmetric_solid(32), (z == x // 2) & (y > 5)):
        smoothed, raw = u3d.to_mesh(solid), u3d.to_mesh(solid, raw=True)
        assert smoothed.bounds == pytest.approx(raw.bounds, abs=1e-6)
        assert smoothed.volume == pytest.approx(raw.volume, rel=0.02)


def test_specks_and_small_cavities_are_removed_and_a_thin_separate_part_is_kept():
    solid = torch.zeros(32, 32, 32, dtype=torch.bool)
    solid[2:30, 4:20, 12:22] = solid[5, 5, 2:10] = True
    expected = u3d.to_mesh(solid)
    solid[10:12, 25:27, 5] = solid[28, 30, 30] = True
    solid[14:16, 10, 16] = False
    assert (expected.body_count, u3d.to_mesh(solid, raw=True).body_count) == (2, 5)
    assert (u3d.to_mesh(solid).body_count, u3d.to_mesh(solid).volume) == (2, pytest.approx(expected.volume))


@pytest.mark.parametrize("seed", range(3))
def test_a_smoothed_surface_separates_the_same_cell_centres(seed):
    solid = torch.from_numpy(gaussian_filter(np.random.default_rng(seed).normal(size=(14, 14, 14)), 2) > 0)
    mesh = u3d.to_mesh(solid)
    assert mesh.is_volume
    assert torch.equal(u3d.voxelise(u3d.Meshes(torch.tensor(mesh.vertices), torch.tensor(mesh.faces)), 14), solid)
