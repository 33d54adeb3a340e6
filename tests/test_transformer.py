import pytest
import torch
import torch.nn.functional as F

import u3d_pyro as u3d

pytestmark = pytest.mark.usefixtures("two_threads")


def warp_with_grid_sample(inputs, maps, side):
    """Warp `[count, *cells, channels]` inputs with `affine_grid`, which orders the axes of its maps in reverse."""
    axes = maps.shape[-2]
    theta = torch.cat([maps[..., :-1].flip(-1), maps[..., -1:]], -1).flip(-2)
    grid = F.affine_grid(theta, [len(inputs), 1, *[side] * axes], align_corners=False)
    return F.grid_sample(inputs.movedim(-1, 1), grid, align_corners=False).movedim(1, -1)


def assert_values_and_gradients_close(actual, expected, inputs, atol_factor=1):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    weights = torch.randn_like(expected)
    gradients = [torch.autograd.grad((output * weights).sum(), inputs) for output in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4 * atol_factor, rtol=1e-4)


@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize(("batch", "steps", "size", "side"), [((2,), 3, 4, 9), ((3, 2), 1, 7, 5), ((), 2, 3, 6)])
def test_the_separable_warp_equals_grid_sample(axes, batch, steps, size, side):
    patches = torch.randn(*batch, steps, *[size] * axes, 2, dtype=torch.float64, requires_grad=True)
    scale, shift = (torch.randn(*batch, steps, axes, dtype=torch.float64, requires_grad=True) for _ in range(2))
    maps = torch.cat([scale.diag_embed(), shift[..., None]], -1)
    expected = warp_with_grid_sample(patches.flatten(0, len(batch)), maps.flatten(0, -3), side).unflatten(
        0, (*batch, steps)
    )
    actual = u3d.warp_separable(patches, scale, shift, side)
    assert_values_and_gradients_close(actual, expected.sum(len(batch)), (patches, scale, shift))


def test_the_affine_warp_equals_grid_sample():
    volumes = torch.randn(2, 5, 5, 5, 3, dtype=torch.float64, requires_grad=True)
    maps = (0.6 * torch.randn(2, 4, 3, 4, dtype=torch.float64)).requires_grad_()
    expected = warp_with_grid_sample(volumes.repeat_interleave(4, 0), maps.flatten(0, 1), 7).unflatten(0, (2, 4))
    assert_values_and_gradients_close(u3d.warp_affine(volumes, maps, 7), expected, (volumes, maps))


def test_a_shift_moves_along_its_own_axis():
    volume = torch.randn(4, 4, 4, 1)
    shifted = u3d.warp_separable(volume[None], torch.ones(1, 3), torch.tensor([[0.5, 0, 0]]), 4)
    torch.testing.assert_close(shifted[:3], volume[1:])


def test_an_affine_writer_with_zero_shear_equals_the_separable_writer():
    settings, modalities = {"writes": 2, "state": 16, "patch": 4}, u3d.Modalities(resolution=10)
    separable, affine = (u3d.build(u3d.PaperVolumesConfig(**settings, affine=a), modalities)[0] for a in (False, True))
    affine.load_state_dict(separable.state_dict(), strict=False)
    for weight in affine.writer.shear_head.parameters():
        torch.nn.init.zeros_(weight)
    canvases = [torch.manual_seed(0) and model(u3d.Batch(size=2)).logit() for model in (separable, affine)]
    assert canvases[0].std() > 0.01
    torch.testing.assert_close(*canvases, atol=1e-3, rtol=0)


@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize(("size", "side", "channels"), [(4, 9, 1), (12, 8, 16), (1, 3, 2), (5, 1, 1)])
def test_the_kernel_matches_the_reference(axes, size, side, channels):
    patches = torch.randn(2, 3, *[size] * axes, channels, requires_grad=True)
    scale, shift = ((std * torch.randn(4, 2, 3, axes)).requires_grad_() for std in (1, 0.6))
    expected = u3d.warp_separable(patches.double(), scale.double(), shift.double(), side).float()
    assert_values_and_gradients_close(
        u3d.warp_separable(patches, scale, shift, side), expected, (patches, scale, shift), 10
    )


def test_a_nan_shift_propagates_to_the_output():
    shift = torch.tensor([[0, torch.nan, 0]])
    assert u3d.warp_separable(torch.ones(1, 4, 4, 4, 1), torch.ones(1, 3), shift, 6).isnan().any()


def test_maps_broadcast_and_non_cubic_inputs_are_rejected():
    patches, scale, shift = torch.randn(5, 2, 4, 4, 4, 1), 1 + torch.rand(5, 2, 3), torch.rand(3)
    assert torch.equal(*(u3d.warp_separable(patches, scale, offset, 6) for offset in (shift, shift.repeat(5, 2, 1))))
    with pytest.raises(u3d.InputError, match="cubes or squares"):
        u3d.warp_separable(patches[:, :, :3], scale, shift, 6)
