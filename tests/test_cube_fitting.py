"""The cube that posed views get, on import and as the input of a run."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    assert_import_refused,
    compute_mask_hit_fraction,
    get_occupied_points,
    import_to_sibling,
    make_asymmetric_solid,
    render_orbit_views,
    write_object,
)

import u3d_pyro as u3d
from u3d_pyro.data.domain import Domain
from u3d_pyro.geometry.frame import create_upright_frame, get_half_side, transform_points


@pytest.mark.parametrize(
    ("centre", "half_side"), [((4e6, -3e5, 20), 3), ((0, 0, 0), 0.05), ((0, 0, 0), 700), ((0.6, 0, 0), 1)]
)
def test_cube_is_fitted_to_the_object(tmp_path, centre, half_side):
    item = import_to_sibling(write_object(tmp_path / "a", render_orbit_views(), centre, half_side)).item(0)
    points = get_occupied_points() * half_side + centre
    assert 0.7 < np.abs(transform_points(np.linalg.inv(item.to_user), points)).max() < 1
    assert compute_mask_hit_fraction(item, points) > 0.98


def test_default_cube_is_kept_and_a_cube_that_misses_the_object_is_rejected(tmp_path):
    directory = write_object(tmp_path / "a", render_orbit_views())
    assert_import_refused(directory, "miss the cube", centre=(3, 0, 0), half_side=0.5)
    assert (import_to_sibling(directory).to_user[0] == np.eye(4)).all()
    assert u3d.import_data(directory, tmp_path / "half.h5", half_side=2, up="-y").to_user[0, 1, 2] == -2


def test_cubes_of_different_sizes_are_reported(tmp_path, capsys):
    for name, half_side in (("a", 1), ("b", 30)):
        write_object(tmp_path / "in" / name, render_orbit_views(), half_side=half_side)
    import_to_sibling(tmp_path / "in")
    assert "cubes have half sides from 1 to 2" in capsys.readouterr().err


def test_input_up_axis_is_independent_of_the_training_frame(trained, scene, capsys):
    domain = replace(u3d.load(trained).domain, to_user=create_upright_frame("y").tolist())
    assert (next(u3d.read_objects(scene[0], domain)).to_user == np.eye(4)).all()
    assert "is assumed to have z up" in capsys.readouterr().err


@pytest.mark.parametrize("half_side", [0.5, 100])
def test_few_views_in_any_units_get_a_cube_that_the_run_admits(data, tmp_path, half_side):
    domain, solid = Domain.from_dataset(u3d.Dataset(data), u3d.Config()), torch.ones(16, 16, 16, dtype=torch.bool)
    solid[:, :5] = solid[:, 11:] = solid[..., :4] = solid[..., 12:] = False
    views = u3d.cast(solid, u3d.Camera.orbit(torch.tensor([80.0, 100, 270, 10]), 20))
    (item,) = u3d.read_objects(write_object(tmp_path / "bar", views, half_side=half_side), domain)
    domain.require_cameras_in_range(item.views.cameras, "bar")
    assert 0.9 < get_half_side(item.to_user) / half_side < 1.35


def test_an_object_in_wide_frames_is_not_shrunk_below_the_pixel_scale_of_training(data, tmp_path):
    domain, angles = Domain.from_dataset(u3d.Dataset(data), u3d.Config()), (torch.tensor([20.0, 130, 250]), 20)
    wide, narrow = u3d.Camera.orbit(*angles, (150, 200), 4, 110), u3d.Camera.orbit(*angles, domain.size)
    (item,) = u3d.read_objects(write_object(tmp_path / "chair", u3d.cast(make_asymmetric_solid(), wide)), domain)
    assert (item.views.cameras.intrinsics[:, :2] >= narrow.intrinsics[:, :2]).all()
