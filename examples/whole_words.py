"""A selector of your own for the built-in diffusion provider: it hides whole words. Run it with

make run CONFIG=examples/whole_words.toml
"""

import numpy as np

from batchspool.producers import Selection, Selector


class WholeWords(Selector):
    always_mask = True

    rate: float = 0.15
    last_space_id: int = 1  # Characters are sorted, so the newline and the space come first.

    def select(self, windows, rng):
        spaces = windows.tokens <= self.last_space_id
        word = spaces.cumsum(axis=1)
        chosen = rng.random((len(word), word.shape[1] + 1)) < self.rate
        return Selection(np.take_along_axis(chosen, word, axis=1) & ~spaces)
