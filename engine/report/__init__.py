"""One self-contained HTML page on one run, or on several side by side."""

from .page import write_report

__all__ = ["write_report"]
