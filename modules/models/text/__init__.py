"""Models that write text: the character language model and the inflector."""
