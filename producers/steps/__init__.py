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
from .corruption import corrupt, label, next_tokens
from .order import epoch_order
from .packing import RowPlan, pack, plan_rows
from .selection import Diffusion, Fixed, Random, Span, Sticky, select
from .windows import Rows, causal_windows, cut_windows, line_windows, random_windows, short_lines

__all__ = [
    "Diffusion",
    "Fixed",
    "Random",
    "RowPlan",
    "Rows",
    "Span",
    "Sticky",
    "Text",
    "Vocabulary",
    "causal_windows",
    "corrupt",
    "cut_windows",
    "epoch_order",
    "label",
    "line_windows",
    "next_tokens",
    "pack",
    "plan_rows",
    "random_windows",
    "select",
    "short_lines",
]
