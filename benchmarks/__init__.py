"""Measures the runner against its peers. Run `python -m benchmarks --help`."""
