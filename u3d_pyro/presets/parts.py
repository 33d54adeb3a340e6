"""The step that every preset's `build_parts` shares."""

from typing import Any

from u3d_pyro.interfaces import ContextReader, Writer
from u3d_pyro.nn.core import Core
from u3d_pyro.presets.settings import ModelSettings


def build_core(config: ModelSettings, reader: ContextReader[Any, Any, Any], writer: Writer[Any, Any]) -> Core:
    """The LSTM between a reader and a writer."""
    return Core(config.writes, writer.latents, reader.size, config.state, writer.local)
