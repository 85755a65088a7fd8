"""Starts a job's ranks, or joins those that a cluster's launcher started."""

from .launcher import launch, planned_layout

__all__ = ["launch", "planned_layout"]
