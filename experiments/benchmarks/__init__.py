"""The parts of `benchmark.py`. Every input is random or simulated; only speed is measured."""
