"""The backends that come with farm, one file each."""
