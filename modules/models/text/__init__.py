"""Models that write text: the character language model, the inflector, and inflection by analogy."""
