"""VGen's formats: its dialect of configs, its names for tensors, and its per-rank EMA files."""
