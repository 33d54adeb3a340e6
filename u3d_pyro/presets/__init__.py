"""The presets. Each family's directory has its config, its networks and its `build` module."""
