"""Tasks that teach a model to sample in a few steps, with its guidance built in."""
