"""Data sets of captioned videos and pictures."""
