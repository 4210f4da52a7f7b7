"""The version, where the package's own modules can import it."""

__version__ = "0.1.0"
