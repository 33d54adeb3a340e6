"""The u3d command."""
