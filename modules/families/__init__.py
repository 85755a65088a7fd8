"""One folder for each family of published models."""
