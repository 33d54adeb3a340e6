"""Samplers of training batches."""
