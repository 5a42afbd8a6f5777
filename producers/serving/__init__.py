"""Serving a provider's stream to a queue, from one process or from many."""
