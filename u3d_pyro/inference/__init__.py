"""Objectives, and inference with a trained run."""
