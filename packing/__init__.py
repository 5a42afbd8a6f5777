"""Pack indivisible items into rows so that no item attends to another."""

from .plan import Plan, plan_packing
from .sequences import PackedSequences, pack_sequences
from .words import WordPacking

__all__ = ["PackedSequences", "Plan", "WordPacking", "pack_sequences", "plan_packing"]
