"""Layers that several presets share."""
