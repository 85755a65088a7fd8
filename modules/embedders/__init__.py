"""Frozen encoders of texts and pictures."""
