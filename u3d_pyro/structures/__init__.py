"""The tensor containers that all other packages exchange."""
