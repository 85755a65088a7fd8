"""Checkpoints and exports: their formats, saving, and what a resume may change."""
