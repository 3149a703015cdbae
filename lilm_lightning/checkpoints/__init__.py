"""The one Checkpoint type: find, read, write, migrate and keep."""
