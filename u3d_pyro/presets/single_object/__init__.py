"""The `object` preset."""
