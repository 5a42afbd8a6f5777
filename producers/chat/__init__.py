"""Chat fine-tuning that trains only on the replies."""

from .provider import ChatSFT

__all__ = ["ChatSFT"]
