"""Likelihoods: from a projected canvas to the distribution of an observation."""
