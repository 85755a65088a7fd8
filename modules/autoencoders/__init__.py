"""Autoencoders, and their posteriors."""
