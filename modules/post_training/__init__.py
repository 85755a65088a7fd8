"""What follows training: distilling a model into a few steps, and learning from preferences."""
