"""Sequence parallelism: the ranks of a group compute one micro-batch, each on a slice of its tokens."""
