"""Published networks, as diffusers and transformers load them."""
