"""Runs: a model and a guide with their config, in memory and on disk."""
