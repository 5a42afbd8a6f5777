"""A map-style PyTorch `Dataset` as a stream: its order, its examples, and what identifies it."""
