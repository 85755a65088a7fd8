"""The base classes through which the engine and the modules meet."""
