"""The cache of latents and embeddings."""
