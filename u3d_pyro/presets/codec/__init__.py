"""The `volumes-codec` preset."""
