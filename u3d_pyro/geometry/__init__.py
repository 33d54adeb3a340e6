"""Coordinate frames, rotations, voxel grids, and conversions between meshes and voxels."""
