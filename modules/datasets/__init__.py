"""Data sets, and the readers of their listings."""
