"""Models that write text: captioners, the character language model and the inflector."""
