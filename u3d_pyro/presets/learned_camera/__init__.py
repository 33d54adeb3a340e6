"""The `learned-camera` preset."""
