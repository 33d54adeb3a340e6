"""The checkpoint keys of run format 5, translated to the current attribute names."""

from collections.abc import Mapping

from torch import nn

# Maps a format-5 attribute to its current names. A class that had the attribute must have exactly one of them.
RENAMED_ATTRIBUTES: dict[str, tuple[str, ...]] = {
    "back": ("up",),
    "bearings": ("coverage_embedding",),
    "blank": ("initial_code",),
    "camera": ("camera_modulation",),
    "canvas": ("canvas_linear",),
    "cells": ("cell_embedding", "cell_head"),
    "classes": ("class_embedding",),
    "context": ("context_embedding",),
    "controls": ("modulation",),
    "convolve": ("conv",),
    "deeper": ("hidden_layers",),
    "details": ("detail_head",),
    "far": ("deep_encoder",),
    "finish": ("final_block",),
    "first": ("base_head", "hypothesis_head", "initial_canvas"),
    "flat": ("image_decoder",),
    "flatten": ("ray_projection",),
    "gain": ("cell_gate",),
    "glimpse": ("glimpse_conv",),
    "half_": ("half_conv",),
    "halve": ("down",),
    "hear": ("symmetry_embedding",),
    "images": ("image_encoder", "image_read"),
    "lamp": ("raw_headlight_fraction",),
    "later": ("step_heads",),
    "lines": ("axis_linears",),
    "mirrors": ("mirror_linear",),
    "mix": ("mixer", "decoder"),
    "more": ("hidden_linear",),
    "moves": ("displacement_heads",),
    "narrow": ("reduction",),
    "near": ("conv", "shallow_encoder", "neighbour_embedding"),
    "noise": ("raw_noise_scale",),
    "observed": ("observation_linear",),
    "patch": ("patch_head",),
    "place": ("position_embedding", "latent_embedding", "profile_embedding"),
    "places": ("vertex_embedding",),
    "polish": ("voxel_refiner",),
    "proof": ("carving_embedding",),
    "quarter": ("quarter_conv",),
    "shear": ("shear_head",),
    "slabs": ("slab_embedding", "slab_head"),
    "softness": ("raw_soft_edge_logit",),
    "solid": ("volume_conv",),
    "spread": ("raw_shift_scale",),
    "state": ("state_linear",),
    "steer": ("global_embedding",),
    "stretch": ("scale_head",),
    "summarise": ("summary_head",),
    "trust": ("symmetry_gate",),
    "ups": ("up_layers",),
    "volumes": ("volume_read",),
    "voxels": ("voxel_embedding",),
    "waves": ("harmonic_head",),
    "what": ("patch_embedding",),
    "where": ("window_head",),
    "whole": ("global_conv", "global_head", "global_encoder", "shape_embedding"),
    "wide": ("bottleneck",),
}


def migrate_weight_name(key: str, networks: Mapping[str, nn.Module]) -> str:
    """Follow `key` through the live `networks`, so that a variant's own attribute of the same name keeps it."""
    prefix = "optimiser." if key.startswith("optimiser.") else ""
    root, *attributes = key.removeprefix(prefix).split(".")
    owner: object = networks.get(root)
    path = [root]
    for attribute in attributes:
        candidates = attribute, *RENAMED_ATTRIBUTES.get(attribute, ())
        path.append(next((name for name in candidates if hasattr(owner, name)), attribute))
        owner = getattr(owner, path[-1], None)
    return prefix + ".".join(path)
