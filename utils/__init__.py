"""Shared foundations: registries, config, interfaces, media I/O and logging."""
