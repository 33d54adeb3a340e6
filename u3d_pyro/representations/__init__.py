"""Representations: what a canvas means."""
