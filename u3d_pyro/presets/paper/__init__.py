"""The `paper-*` presets: the architecture of Rezende et al. 2016."""
