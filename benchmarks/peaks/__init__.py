"""The tables of `benchmarks/memory.py`."""
