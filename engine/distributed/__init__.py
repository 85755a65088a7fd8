"""The ranks, their mesh, and how networks are spread over it."""
