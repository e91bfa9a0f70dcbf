"""The library's version. Each fit records it."""

__version__ = "0.1.0"
