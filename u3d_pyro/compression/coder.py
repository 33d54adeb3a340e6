"""Range coding of volumes: first the quantised latents, then the voxels conditioned on them."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import constriction
import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt32
from numpy import ndarray
from pyro import poutine
from torch import Tensor

from u3d_pyro.compression.fixed_point import FixedPointMode, lookup_sigmoid, quantise_network, tabulate_probabilities
from u3d_pyro.inference.draws import inference_context
from u3d_pyro.presets.codec.likelihood import NeighbourLikelihood
from u3d_pyro.presets.codec.neighbourhood import get_neighbour_layout
from u3d_pyro.programs.sites import get_latent_sites
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import Batch, Voxels
from u3d_pyro.utils import require

# These are part of the file format.
GROUP_SIZE = 32  # objects whose wavefronts are interleaved
LATENT_SCALE, MAX_LATENT = 1, 6  # Latents are multiples of 1 / LATENT_SCALE in [-MAX_LATENT, MAX_LATENT].
VOXEL_MODEL = constriction.stream.model.Bernoulli(perfect=False)
SYMBOL_OFFSET = LATENT_SCALE * MAX_LATENT

MAX_CHUNK_VOXELS = 4 * 30**3  # per forward pass of the encoder. It does not affect the output.


@dataclass(frozen=True)
class CodeLength:
    """Each object's ideal code length in nats, under the coder's quantised probabilities."""

    latents: Float[Tensor, " objects"]
    voxels: Float[Tensor, " objects"]


class Coder:
    """Encodes and decodes volumes with a fixed-point copy of a run's model."""

    def __init__(self, run: Run) -> None:
        self.run, self.model = run, quantise_network(run.model)
        likelihood = self.model.likelihood
        require(isinstance(likelihood, NeighbourLikelihood), f"{run.name}: is not a run of the preset volumes-codec")
        assert isinstance(likelihood, NeighbourLikelihood)
        self.likelihood = likelihood
        self.latent_sizes = [self.model.core.latents_at(t) for t in self.model.core.steps]
        self.wavefronts = get_neighbour_layout(likelihood.side, torch.device("cpu")).wavefronts
        self.prior = tabulate_probabilities(lambda z: (-z * z / 2).exp(), MAX_LATENT, LATENT_SCALE).clamp(min=2**-24)
        self.latent_model = constriction.stream.model.Categorical(self.prior.numpy(), perfect=False)

    @property
    def fingerprint(self) -> bytes:
        weights = sorted(self.model.state_dict().items())
        return hashlib.sha256(b"".join(weight.numpy().astype("<f8").tobytes() for _, weight in weights)).digest()

    def encode(self, groups: Iterable[Bool[Tensor, "group x y z"]]) -> UInt32[ndarray, " words"]:
        """Return the range coder's 32-bit words. Every group but the last must have `GROUP_SIZE` objects."""
        encoder = constriction.stream.queue.RangeEncoder()
        for volumes in groups:
            symbols = self.infer_symbols(volumes)
            encoder.encode(symbols.flatten().numpy(), self.latent_model)
            voxels, probabilities = volumes.flatten(1).int(), self._predict_voxels(volumes, symbols)
            for cells in self.wavefronts:
                encoder.encode(
                    voxels[:, cells].flatten().numpy(), VOXEL_MODEL, probabilities[:, cells].flatten().numpy()
                )
        return encoder.get_compressed()

    def decode(self, words: UInt32[ndarray, " words"], object_count: int) -> Iterator[Bool[Tensor, "group x y z"]]:
        decoder = constriction.stream.queue.RangeDecoder(words)

        def decode_voxels(logits: Tensor) -> Tensor:
            with torch._C.DisableTorchFunction():
                voxels = decoder.decode(VOXEL_MODEL, lookup_sigmoid(logits).flatten().numpy())
                return torch.from_numpy(voxels).view(logits.shape)

        for start in range(0, object_count, GROUP_SIZE):
            count = min(GROUP_SIZE, object_count - start)
            symbols = np.asarray(decoder.decode(self.latent_model, count * sum(self.latent_sizes)))
            canvas = self._compute_canvas(torch.from_numpy(symbols).view(count, sum(self.latent_sizes)))
            with FixedPointMode():
                volumes = self.likelihood.decode_wavefronts(canvas, decode_voxels)
            yield volumes

    @torch.no_grad()
    def infer_symbols(self, volumes: Bool[Tensor, "objects x y z"]) -> Int[Tensor, "objects latents"]:
        """Quantise the guide's means. Only the encoder runs the guide, so it can use floating point."""
        with inference_context(self.run), _QuantisedMean():
            trace = poutine.trace(self.run.guide).get_trace(Batch(observed=Voxels(volumes)).to(self.run.device))
        sites = get_latent_sites(trace)
        shapes = [tuple(site["fn"].event_shape) for site in sites.values()]
        require(shapes == [(size,) for size in self.latent_sizes], "a codec needs one latent site for each write")
        return (torch.cat([site["value"] for site in sites.values()], -1).cpu() * LATENT_SCALE).int() + SYMBOL_OFFSET

    def compute_code_length(
        self, volumes: Bool[Tensor, "objects x y z"], symbols: Int[Tensor, "objects latents"]
    ) -> CodeLength:
        probabilities = self._predict_voxels(volumes, symbols)
        voxels = -probabilities.where(volumes.flatten(1), 1 - probabilities).log().sum(1)
        return CodeLength(-(self.prior / self.prior.sum()).log()[symbols].sum(1), voxels)

    def _compute_canvas(self, symbols: Int[Tensor, "objects latents"]) -> Tensor:
        latents = ((symbols - SYMBOL_OFFSET).double() / LATENT_SCALE).split(self.latent_sizes, -1)
        with FixedPointMode():
            state = self.model.start(Batch(size=len(symbols)))
            for t, z in enumerate(latents, 1):
                state = self.model.step(t, state, z)
            return self.model.projection(self.model.develop(state))

    def _predict_voxels(
        self, volumes: Bool[Tensor, "objects x y z"], symbols: Tensor
    ) -> Float[Tensor, "objects cells"]:
        """Return each voxel's occupancy probability, given the latents and the voxels that precede it."""
        canvas, size = self._compute_canvas(symbols), max(1, MAX_CHUNK_VOXELS // volumes[0].numel())
        with FixedPointMode():
            logits = torch.cat(list(map(self.likelihood.compute_all_logits, canvas.split(size), volumes.split(size))))
        return lookup_sigmoid(logits)


class _QuantisedMean(poutine.messenger.Messenger):
    """Sets each latent to its distribution's mean, quantised."""

    def _pyro_sample(self, msg: Any) -> None:
        if msg["fn"].has_rsample and not msg["is_observed"]:
            msg["value"] = (msg["fn"].mean * LATENT_SCALE).round().clamp(-SYMBOL_OFFSET, SYMBOL_OFFSET) / LATENT_SCALE
