"""Read the base colour of glTF primitives: its factor, its texture and the vertex colours."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray

from u3d_pyro.data.io.gltf_asset import Asset, Json, decode_data_uri
from u3d_pyro.data.io.textures import AppearanceBuilder
from u3d_pyro.structures.appearance import CLAMP, MIRROR, REPEAT

WRAP_MODES = {10497: REPEAT, 33071: CLAMP, 33648: MIRROR}
SPECULAR_GLOSSINESS = "KHR_materials_pbrSpecularGlossiness"


class Instance(NamedTuple):
    primitive: Json
    triangles: Int[ndarray, "faces 3"]  # rows of the primitive's accessors, in the winding of the merged mesh


def _get_material(asset: Asset, primitive: Json) -> Json:
    return asset.document["materials"][primitive["material"]] if "material" in primitive else {}


def is_invisible(asset: Asset, primitive: Json) -> bool:
    """Whether the alpha of the base colour hides the primitive everywhere, whatever its texture."""
    try:
        material = _get_material(asset, primitive)
        alpha, mode = _get_base_colour(material)[0][3], material.get("alphaMode")
        return alpha < material.get("alphaCutoff", 0.5) if mode == "MASK" else mode == "BLEND" and alpha == 0
    except (LookupError, TypeError, AttributeError):  # `read_gltf_appearance` reports a malformed material.
        return False


def _get_base_colour(material: Json) -> tuple[list[float], Json | None]:
    """The RGBA factor, and any reference to a texture."""
    fields = material.get("pbrMetallicRoughness") or material.get("extensions", {}).get(SPECULAR_GLOSSINESS, {})
    factor = fields.get("baseColorFactor", fields.get("diffuseFactor", (1, 1, 1)))
    return [*factor, 1][:4], fields.get("baseColorTexture", fields.get("diffuseTexture"))


def _list_ignored_features(material: Json) -> Iterator[str]:
    name = f"material {material['name']!r}" if "name" in material else "a material"
    if material.get("alphaMode", "OPAQUE") != "OPAQUE":
        yield f"the transparency of {name}, whose faces are all solid"
    if "emissiveTexture" in material:
        yield f"the emissive texture of {name}"


def read_gltf_appearance(asset: Asset, instances: Sequence[Instance], builder: AppearanceBuilder) -> None:
    stop = 0
    for primitive, triangles in instances:
        faces, attributes = slice(stop, stop := stop + len(triangles)), primitive["attributes"]
        factor, reference = _get_base_colour(material := _get_material(asset, primitive))
        builder.problems += [feature for feature in _list_ignored_features(material) if feature not in builder.problems]
        colours = np.array(factor[:3], float)
        if "COLOR_0" in attributes:
            colours = colours * asset.read_accessor(attributes["COLOR_0"])[triangles, :3]
        builder.colours[faces] = _linear_to_srgb(colours)
        if reference:
            transform = reference.get("extensions", {}).get("KHR_texture_transform", {})
            if (name := f"TEXCOORD_{transform.get('texCoord', reference.get('texCoord', 0))}") in attributes:
                builder.uv[faces] = _transform_uv(asset.read_accessor(attributes[name])[triangles], transform)
                _set_texture(asset, asset.document["textures"][reference["index"]], faces, builder)


def _linear_to_srgb(colours: ndarray) -> ndarray:
    return np.where(colours > 0.0031308, 1.055 * colours.clip(0) ** (1 / 2.4) - 0.055, 12.92 * colours)


def _transform_uv(uv: Float[ndarray, "*points 2"], transform: dict[str, Any]) -> Float[ndarray, "*points 2"]:
    cosine, sine = np.cos(angle := transform.get("rotation", 0)), np.sin(angle)
    return uv * transform.get("scale", 1) @ [[cosine, -sine], [sine, cosine]] + transform.get("offset", 0)


def _set_texture(asset: Asset, texture: Json, faces: slice, builder: AppearanceBuilder) -> None:
    sampler = asset.document["samplers"][texture["sampler"]] if "sampler" in texture else {}
    wrap_u, wrap_v = (WRAP_MODES.get(sampler.get(key, 0), REPEAT) for key in ("wrapS", "wrapT"))
    # A WebP or other extension names its own image, and the plain source is then optional.
    index = next(each["source"] for each in (texture, *texture.get("extensions", {}).values()) if "source" in each)
    image = asset.document["images"][index]
    name, wrap_modes = f"image {index}", (wrap_u, wrap_v)
    if "bufferView" in image:
        builder.set_texture(faces, name, partial(asset.get_view_bytes, image["bufferView"]), wrap_modes)
    elif image["uri"].startswith("data:"):
        builder.set_texture(faces, name, partial(decode_data_uri, image["uri"]), wrap_modes)
    else:
        builder.set_texture(faces, unquote(image["uri"]), wrap_modes=wrap_modes)
