"""Producers write ready-made training batches into a directory; the trainer takes them out."""
