"""Words and their inflected forms, from SIGMORPHON tables or from `.src` and `.tgt` files."""
