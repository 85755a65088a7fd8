"""Evaluation, previews and logging: the hooks that every run has."""
