"""Optimizers, schedules and the EMA."""
