"""Readers for the supported file formats."""
