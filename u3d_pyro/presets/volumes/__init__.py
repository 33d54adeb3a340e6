"""The `volumes` and `volumes-views` presets."""
