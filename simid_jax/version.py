"""The package's version, which runs record."""

__version__ = "0.2.0"
