import itertools
import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, SMALL

import u3d_pyro as u3d
from u3d_pyro.compression import coder as coder_module
from u3d_pyro.compression.fixed_point import FixedPointMode, quantise, quantise_network
from u3d_pyro.presets.codec.likelihood import PROFILE_CHANNELS, NeighbourLikelihood

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.fixture(scope="module")
def run(solids):
    return u3d.train(solids, solids.with_name("codec"), u3d.CodecConfig(**SMALL, steps=120, learning_rate=1e-2))


@pytest.fixture(scope="module")
def volumes(solids):
    return u3d.Dataset(solids).volumes(range(40))


def compress_volumes(run, volumes, path):
    u3d.compress(run, (u3d.Item(str(k), volume=volume) for k, volume in enumerate(volumes)), path)
    return path


def decompress_file(run, path):
    u3d.decompress(run, path, path.with_suffix(".npy"))
    return torch.from_numpy(np.load(path.with_suffix(".npy")))


def test_the_likelihood_sums_to_one_and_samples_follow_it():
    canvas = torch.randn(6, PROFILE_CHANNELS)
    canvas[:, 0] *= 0.5
    all_volumes = torch.tensor(list(itertools.product((0.0, 1.0), repeat=8))).view(-1, 2, 2, 2)
    distribution = NeighbourLikelihood(8, 2)(canvas, None, 0)
    probabilities = distribution.log_prob(all_volumes).exp().detach()
    assert probabilities.sum() == pytest.approx(1, abs=1e-4)
    sample_indices = distribution.sample((20000,)).flatten(1) @ 2.0 ** torch.arange(7, -1, -1)
    assert (sample_indices.long().bincount(minlength=256) / 20000 - probabilities).abs().sum() < 0.1


@pytest.mark.parametrize("count", [1, 2, 32, 33])
def test_any_number_of_volumes_round_trips(run, volumes, tmp_path, count):
    assert torch.equal(
        decompress_file(run, compress_volumes(run, volumes[:count], tmp_path / "a.u3z")), volumes[:count].squeeze(0)
    )


def test_out_of_distribution_volumes_round_trip(run, tmp_path):
    noise = torch.rand(5, 16, 16, 16) < torch.tensor([0, 0.01, 0.5, 0.99, 1.1]).view(-1, 1, 1, 1)
    assert torch.equal(decompress_file(run, compress_volumes(run, noise, tmp_path / "a.u3z")), noise)


@pytest.mark.parametrize(("count", "max_overhead"), [(1, 24), (40, 28)])
def test_the_file_size_matches_the_ideal_code_length(run, volumes, tmp_path, count, max_overhead):
    coder, volumes = coder_module.Coder(run), volumes[:count]
    length = coder.compute_code_length(volumes, coder.infer_symbols(volumes))
    ideal_size = (length.latents + length.voxels).sum() / (8 * np.log(2))
    assert ideal_size < compress_volumes(run, volumes, tmp_path / "a.u3z").stat().st_size < ideal_size + max_overhead
    assert ideal_size < len(zlib.compress(np.packbits(volumes.numpy()).tobytes(), 9))


def test_the_quantised_network_matches_the_trained_one(run, volumes):
    coder, solids = coder_module.Coder(run), volumes[:4]
    symbols = coder.infer_symbols(solids)
    latents = ((symbols - coder_module.SYMBOL_OFFSET) / coder_module.LATENT_SCALE).split(coder.latent_sizes, -1)
    fixed = {f"z_{t}": z for t, z in enumerate(latents, 1)}
    site = u3d.infer(run, u3d.Batch(observed=u3d.Voxels(solids)), fixed=fixed).model_trace.nodes["x"]
    expected = -site["fn"].log_prob(site["value"])[0].double()
    torch.testing.assert_close(coder.compute_code_length(solids, symbols).voxels, expected, rtol=0.01, atol=0)


def test_fixed_point_sums_do_not_depend_on_their_order():
    layer, order = quantise_network(torch.nn.Linear(4000, 7)), torch.randperm(4000)
    inputs = quantise(100 * torch.randn(5, 4000))
    shuffled = torch.nn.functional.linear(inputs[:, order], layer.weight[:, order], layer.bias)
    assert torch.equal(layer(inputs), shuffled)


def test_operations_without_a_fixed_point_form_are_rejected():
    values = torch.ones(3, dtype=torch.float64)
    with FixedPointMode(), pytest.raises(u3d.InputError, match="`exp`"):
        values.exp()
    with FixedPointMode(), pytest.raises(u3d.InputError, match="`var_mean`"):
        torch.var_mean(values)


def test_the_chunk_size_does_not_affect_the_output(run, volumes, tmp_path, monkeypatch):
    first = compress_volumes(run, volumes, tmp_path / "a.u3z")
    monkeypatch.setattr(coder_module, "MAX_CHUNK_VOXELS", 1)
    assert compress_volumes(run, volumes, tmp_path / "b.u3z").read_bytes() == first.read_bytes()


def test_a_file_decodes_with_one_thread_and_no_vector_instructions(run, volumes, tmp_path):
    environment = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "OMP_NUM_THREADS": "1"}
    command = ["decompress", run.path, compress_volumes(run, volumes, tmp_path / "a.u3z"), "--out", tmp_path / "a.npy"]
    subprocess.run([sys.executable, "-m", "u3d_pyro", *command], env=os.environ | environment, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), volumes)


def test_any_corruption_is_an_error(run, volumes, tmp_path):
    path = compress_volumes(run, volumes[:1], tmp_path / "a.u3z")
    original = path.read_bytes()
    flipped = [original[:k] + bytes([original[k] ^ 1 << k % 8]) + original[k + 1 :] for k in range(len(original))]
    for content in (*flipped, *[original[:k] for k in range(len(original))], original + b"\0"):
        path.write_bytes(content)
        with pytest.raises(u3d.InputError, match=r"a\.u3z: "):
            decompress_file(run, path)
    assert not path.with_suffix(".npy").exists()


def test_a_decoder_with_different_probabilities_is_detected(run, volumes, tmp_path, monkeypatch):
    path, original = compress_volumes(run, volumes[:3], tmp_path / "a.u3z"), coder_module.lookup_sigmoid
    monkeypatch.setattr(coder_module, "lookup_sigmoid", lambda logits: original(logits + 1))
    with pytest.raises(u3d.InputError, match=r"a\.u3z: "):
        decompress_file(run, path)
    assert not path.with_suffix(".npy").exists()


def test_values_that_would_be_rounded_are_rejected(run, volumes, run_command):
    np.save("soft.npy", 0.9 * volumes[0])
    assert "soft.npy, volume 0: has values between" in run_command(f"compress {run.path} soft.npy --out a.u3z", 1)
    assert not Path("a.u3z").exists()


@pytest.mark.parametrize("up", ["y", "-x"])
def test_imported_arrays_decompress_in_their_own_axes_and_natural_order(run, volumes, run_command, up):
    Path("in").mkdir()
    for index in range(12):
        np.save(f"in/{index}.npy", volumes[index])
    run_command(f"data import in --up={up} --out d.h5")
    run_command(f"compress {run.path} d.h5 --out a.u3z")
    run_command(f"compress {run.path} in --up={up} --out b.u3z")
    assert Path("a.u3z").read_bytes() == Path("b.u3z").read_bytes()
    assert torch.equal(decompress_file(run, Path("a.u3z")), volumes[:12])


def test_the_commands_take_a_split_and_reject_another_model(run, volumes, run_command):
    np.savez("all.npz", X_train=volumes[:3], X_test=volumes[3:5])
    assert "2 volumes" in run_command(f"compress {run.path} all.npz --split test --out a.u3z")
    assert "a.u3z: was compressed by the model" in run_command(
        f"decompress {ROOT / 'tests/stored/volumes-codec'} a.u3z --out a.npy", 1
    )
    run_command(f"decompress {run.path} a.u3z --out a.npy")
    np.testing.assert_array_equal(np.load("a.npy"), volumes[3:5])
