"""What the registries build: models, autoencoders, embedders, diffusion, datasets and tasks."""
