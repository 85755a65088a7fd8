"""ModelScope's text-to-video model."""
