"""What VGen's configs and plugins need."""
