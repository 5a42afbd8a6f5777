"""Consumers that run their own producers. This is the only library code that knows both sides."""

from .owning import spool
from .spool_loader import SpoolLoader

__all__ = ["SpoolLoader", "spool"]
