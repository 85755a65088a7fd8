"""The protocols through which the engine and the modules meet."""
