"""An `Appearance` as the bytes of a safetensors file."""

import io

import numpy as np
import torch
from jaxtyping import UInt8
from numpy import ndarray
from PIL import Image
from safetensors.numpy import load, save

from u3d_pyro.structures import Appearance, Texture, to_uint8


def encode_appearance(appearance: Appearance) -> UInt8[ndarray, " bytes"]:
    arrays = {
        "colours": to_uint8(appearance.colours).numpy(),
        "uv": appearance.uv.float().numpy(),
        "texture_indices": appearance.texture_indices.int().numpy(),
        "wrap_modes": np.array([texture.wrap_modes for texture in appearance.textures], np.uint8),
    }
    for index, texture in enumerate(appearance.textures):
        Image.fromarray(texture.pixels.numpy()).save(stream := io.BytesIO(), "PNG", compress_level=1)
        arrays[f"texture_{index}"] = np.frombuffer(stream.getvalue(), np.uint8)
    return np.frombuffer(bytearray(save({key: np.ascontiguousarray(array) for key, array in arrays.items()})), np.uint8)


def decode_appearance(content: UInt8[ndarray, " bytes"]) -> Appearance:
    arrays = load(content.tobytes())
    textures = tuple(
        Texture(torch.from_numpy(np.array(Image.open(io.BytesIO(arrays[f"texture_{index}"].data)))), tuple(modes))
        for index, modes in enumerate(arrays["wrap_modes"].tolist())
    )
    colours, uv, texture_indices = (torch.tensor(arrays[key]) for key in ("colours", "uv", "texture_indices"))
    return Appearance(colours / 255, uv, texture_indices.long(), textures)
