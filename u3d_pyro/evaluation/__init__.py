"""Metrics, baselines and predictive checks."""
