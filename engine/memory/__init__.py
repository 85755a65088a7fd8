"""Fitting a run into its device: the savings, their estimate, and the choice among them."""
