"""Losses and metrics on held-out rows."""
