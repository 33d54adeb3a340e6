"""The dataset file, its importers and generators, and the batch samplers."""
