"""Rows of words spelled in bytes, with the plan for packing them into a byte decoder."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from ...common.format.schema import narrowest
from ...common.kernels import kernel
from ...packing.plan import Numbers, place
from ..base import FileRequest, schema
from ..sources.cache import StoreWriter, open_store
from ..sources.corpus import CorpusProvider
from ..steps.order import epoch_order

Bytes = NDArray[np.uint8]
SPACE = 32


@kernel
def word_length(text: Bytes, start: int, word_size: int) -> int:
    """A word ends with its first space or control byte, or when it is full, so none is ever lost."""
    stop = min(start + word_size, len(text))
    for end in range(start, stop):
        if text[end] <= SPACE:
            return end + 1 - start
    return stop - start


@kernel
def row_stops(text: Bytes, words: int, word_size: int) -> Numbers:
    stops, start = np.empty(len(text) // words + 1, np.int64), 0
    for row in range(len(stops)):
        if start == len(text):
            return stops[:row]
        for _ in range(words):
            start += word_length(text, start, word_size)
        stops[row] = start
    return stops


@kernel
def spell(words: Bytes, lengths: NDArray[Any], texts: Bytes, starts: Numbers, sizes: Numbers) -> None:
    for i in range(len(words)):
        words[i], start, text = 0, 0, texts[starts[i] : starts[i] + sizes[i]]
        for j in range(words.shape[1]):
            lengths[i, j] = length = word_length(text, start, words.shape[2])
            for k in range(length):
                words[i, j, k] = text[start + k]
            start += length


@kernel
def plan_rows(
    slots: NDArray[Any], counts: Numbers, lengths: NDArray[Any], row_length: int, best_fit: bool
) -> None:
    starts, sizes = np.empty((2, lengths.shape[1]), np.int64)
    for i in range(len(lengths)):
        for j, length in enumerate(lengths[i]):
            starts[j], sizes[j] = -1, length + (length > 0)
        counts[i] = place(starts, sizes, row_length, best_fit)
        for j, start in enumerate(starts):
            slots[i, j] = start


class ByteWords(CorpusProvider):
    """A row is `block_size` words, and each row is planned alone, so that rows can be regrouped freely."""

    type_name = "byte_words"
    size_independent = True

    class Config(CorpusProvider.Config):
        block_size: int = Field(256, ge=1, description="Words in a row.")
        tokenizer: Literal["bytes"] = Field("bytes", description="Always bytes.")
        word_size: int = Field(32, ge=1, le=4096, description="Bytes in a word. A longer one is divided.")
        packing: Literal["none", "greedy", "best_fit"] = Field("best_fit", description="How to plan.")
        max_packed_length: int | None = Field(
            None, le=2**20, description="Slots in a packed row. By default, twice `word_size`."
        )

        @property
        def row_length(self) -> int:
            return 2 * self.word_size if self.max_packed_length is None else self.max_packed_length

        @model_validator(mode="after")
        def _check_room(self) -> Self:
            if self.row_length <= self.word_size:
                raise ValueError("max_packed_length must exceed word_size: a latent vector takes a slot")
            if self.vocab_size:
                raise ValueError("byte_words reads text, so vocab_size has no effect")
            return self

    config: Config

    def setup(self) -> None:
        shape, texts = (self.config.block_size, self.config.word_size), self.corpus.splits

        def build(out: StoreWriter) -> dict[str, Any]:
            for split, text in texts.items():
                start, rest = 0, np.zeros(0, np.uint8)
                out.append(split, [0], np.int64)
                for block in text.blocks():  # Its last row may go on in the next.
                    stops = row_stops(rest := np.concatenate([rest, block]), *shape)[:-1]
                    out.append(split, start + stops, np.int64)
                    taken = int(stops[-1]) if len(stops) else 0
                    start, rest = start + taken, rest[taken:]
                out.append(split, [len(text)], np.int64)
            return {}

        self._rows = open_store("words", [self.corpus.view.name, *shape], build)

    def build_meta(self) -> dict[str, Any]:
        config, count = self.config, self.config.block_size
        fields: dict[str, Any] = {"words": ("uint8", count, config.word_size), "lengths": ("int64", count)}
        if config.packing != "none":
            fields |= {"word_slots": ("int64", count), "packed_rows": ("int64",)}
        return super().build_meta() | {
            "training_type": "WORDS",
            "word_size": config.word_size,
            "max_packed_length": config.row_length,
            "rows_per_epoch": {split: len(self._rows[split]) - 1 for split in self.corpus.splits},
            "batch_schema": schema(**fields),
        }

    def sample_file(self, request: FileRequest) -> Mapping[str, Any]:
        request.accept_controls()
        config, offsets = self.config, self._rows[request.split]
        order = epoch_order(request, len(offsets) - 1)
        sizes = offsets[order + 1] - offsets[order]
        texts, _, starts = self.text_of(request.split).excerpt(offsets[order], sizes)
        shape = (request.rows, config.block_size)
        words = np.empty((*shape, config.word_size), np.uint8)
        lengths = np.empty(shape, narrowest(0, config.word_size))
        spell(words, lengths, texts, starts, sizes)
        if config.packing == "none":
            return {"words": words, "lengths": lengths}
        slots = np.empty(shape, narrowest(-1, config.block_size * config.row_length))
        counts = np.empty(request.rows, np.int64)
        plan_rows(slots, counts, lengths, config.row_length, config.packing == "best_fit")
        return {"words": words, "lengths": lengths, "word_slots": slots, "packed_rows": counts}
