"""Producers write ready-made training batches into a directory; the trainer takes them out."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .loader import SpoolLoader, spool

__all__ = ["SpoolLoader", "spool"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line and the consumer need not load the producers."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import loader

    return getattr(loader, name)
