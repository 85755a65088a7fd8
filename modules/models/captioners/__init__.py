"""Models that write a picture's caption."""
