"""The package's version, which runs record."""

__version__ = "0.3.0"
