"""The `mesh` and `mesh-opengl` presets."""
