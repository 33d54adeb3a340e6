"""Lossless compression of volumes, with a run of `volumes-codec`."""
