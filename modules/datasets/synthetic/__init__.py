"""The sample sets that the small recipes write for themselves."""
