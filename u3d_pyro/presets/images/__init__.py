"""The `images` preset."""
