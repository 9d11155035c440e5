"""A run on disk: its directory, checkpoints and model folders."""
