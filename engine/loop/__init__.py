"""The one training loop, and its update."""
