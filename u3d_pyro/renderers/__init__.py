"""Renderers: from a shape and cameras to images."""
