"""The steps that objectives are made of: order, windows or packing, selection, corruption, labels.

Each works on all the rows of a file at once, and draws only from the request, so a provider that is made of
them is exact:

    def sample_file(self, request):
        text, width = self.text_of(request.split), self.config.block_size
        starts = width * steps.epoch_order(request, len(text) // width)
        rows = steps.cut_windows(text, starts, width)
        rows = steps.select(rows, steps.Fixed(mask_probability=0.15), request.rng, text.vocabulary)
        return {"x": steps.corrupt(rows, request.rng, text.vocabulary), "y": steps.label(rows)}
"""

from ..sources.text import Text, Vocabulary
from .corruption import corrupt, label, next_tokens, partition, replace_spans
from .order import epoch_order, row_rng
from .packing import Repacking, RowPlan, causal_pack, pack, plan_pieces, plan_rows
from .selection import BlockDiffusion, Diffusion, Fixed, Random, Span, Sticky, WholeWord, select
from .spans import SpanInfilling
from .windows import (
    Rows,
    causal_windows,
    cut_windows,
    epoch_windows,
    line_windows,
    random_windows,
    short_lines,
    wrap,
)

__all__ = [
    "BlockDiffusion",
    "Diffusion",
    "Fixed",
    "Random",
    "Repacking",
    "RowPlan",
    "Rows",
    "Span",
    "SpanInfilling",
    "Sticky",
    "Text",
    "Vocabulary",
    "WholeWord",
    "causal_pack",
    "causal_windows",
    "corrupt",
    "cut_windows",
    "epoch_order",
    "epoch_windows",
    "label",
    "line_windows",
    "next_tokens",
    "pack",
    "partition",
    "plan_pieces",
    "plan_rows",
    "random_windows",
    "replace_spans",
    "row_rng",
    "select",
    "short_lines",
    "wrap",
]
