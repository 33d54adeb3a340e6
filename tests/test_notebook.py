import base64
import io
import re

import pytest
import torch
from helpers import make_irregular_cameras
from PIL import Image

import u3d_pyro as u3d
from u3d_pyro.visualization.tiles import TILE_SIZE


def get_image(value):
    (encoded,) = re.findall(r'src="data:image/png;base64,([^"]+)"', value._repr_html_())
    return Image.open(io.BytesIO(base64.b64decode(encoded)))


@pytest.mark.parametrize(("shape", "expected"), [((), (1, 1)), ((3,), (3, 1)), ((2, 3), (3, 2)), ((3, 2, 20), (8, 4))])
def test_views_show_a_bounded_grid_of_their_images(shape, expected):
    views = u3d.Views(make_irregular_cameras(*shape), torch.rand(*shape, 18, 26))
    assert tuple(side // TILE_SIZE for side in get_image(views).size) == expected
    assert len(repr(views)) < 100


def test_shapes_show_their_samples(trained, data):
    shapes = u3d.reconstruct(u3d.load(trained), u3d.Dataset(data).item(0).views)
    assert repr(shapes) == "<8 sampled shapes, from canvases of [16, 16, 16, 2]>"
    assert len(get_image(shapes).getcolors(2**24)) > 10


def test_a_dataset_shows_its_description_as_text(tmp_path, data):
    item = u3d.Dataset(data).item(0)
    dataset = u3d.write_dataset(tmp_path / "<b>.h5", [u3d.Item("a", label="<i>", views=item.views)])
    assert not re.search("<[bi]>", dataset._repr_html_())
    assert get_image(dataset).height > TILE_SIZE


def test_an_evaluation_and_a_check_show_their_tables(trained, data, tmp_path):
    run = u3d.load(trained)
    assert "F-score" in u3d.evaluate(run, data, objects=2, particles=1)._repr_html_()
    check = u3d.check(run, data, objects=2, draws=19)
    u3d.write_check(check, tmp_path / "check")
    assert "90% intervals cover" in check._repr_html_()
    assert u3d.open_check(tmp_path / "check")._repr_html_() == check._repr_html_()
    assert "z_1" in check["posterior"]._repr_html_()
