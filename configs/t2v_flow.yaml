# Another name for the default recipe, which trains by flow matching.
base: t2v
