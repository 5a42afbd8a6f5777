"""Span fill in the middle (Bavarian et al., arXiv 2207.14255): cut a row, then rearrange its pieces.

Sentinels, and tokenizing three parts apart, make a piece longer. So each piece is given some spare slots
when the rows are cut, and those that it does not need become padding. No text is ever trimmed away.
"""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.errors import ConfigError
from ...common.format.meta import IGNORE_INDEX
from ...common.kernels import Ints, kernel, word
from ...packing.plan import Numbers
from ..base import FileRequest
from ..randomness import keys, uniform
from ..sources.text import Text, Vocabulary
from ..sources.tokenizers import part_tokenizer
from .order import RowRandom, epoch_order, row_rng

PARTS = ("prefix", "suffix", "middle", "end")
SENTINELS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"),
)
"""Those of StarCoder, Qwen and CodeGemma, SantaCoder, DeepSeek, and Code Llama, in the order of `PARTS`."""
GROWTH = 6
"""Tokens that a piece may gain because its two cuts divide subwords."""
CHARACTER_TOKENS = 3
"""A row's edge moves back by up to this many, to where a character begins."""
PLAIN, PSM, SPM = 0, 1, 2


def with_sentinels(vocabulary: Vocabulary) -> tuple[Vocabulary, dict[str, int]]:
    """Return the vocabulary, with any ids that it lacked, and the id of each of `PARTS`."""
    known = vocabulary.ids_by_text
    names = next((own for own in SENTINELS if known.keys() >= {*own[:3]}), ())
    found = {"end": vocabulary.ids["eos"]} if "eos" in vocabulary.ids else {}
    found |= {part: known[name] for part, name in zip(PARTS, names, strict=False) if name in known}
    vocabulary = vocabulary.with_roles(tuple(f"fim_{part}" for part in PARTS if part not in found))
    return vocabulary, {part: found.get(part, vocabulary.ids.get(f"fim_{part}", 0)) for part in PARTS}


class SpanInfilling:
    """Causal rows, in which some pieces of text are rearranged so that their middle comes last.

    Args:
        vocabulary: The text's own. `self.vocabulary` also has any sentinels that it lacked.
        fim_rate: The chance that a document's piece in a row is rearranged.
        spm_rate: The share of those that put the suffix first.
    """

    def __init__(self, vocabulary: Vocabulary, width: int, fim_rate: float, spm_rate: float) -> None:
        self.vocabulary, self.sentinels = with_sentinels(vocabulary)
        self._spelling, self._tokenizer = vocabulary.spelling, part_tokenizer(vocabulary)
        self._width, self._fim_rate, self._spm_rate = width, fim_rate, spm_rate
        self._spare = len(PARTS) + GROWTH * ("tokenizer_json" in vocabulary.codec)
        self._reach = CHARACTER_TOKENS * (not self._spelling.starts_character.all())
        self._stride = width + 1 - self._spare - self._reach
        if self._stride <= self._spare:
            least = 2 * self._spare + self._reach
            raise ConfigError(f"the sentinels leave no room for text. Set block_size to {least} or more.")

    def count_rows(self, text: Text) -> int:
        """Return the rows in an epoch, which has each token of the text once."""
        return -(-(len(text) + self._spare * (len(text.documents) - 2)) // self._stride)

    def check(self, text: Text) -> None:
        """Raise `ConfigError` unless the tokenizer keeps the start of `text`, wherever that is cut."""
        lengths = np.array([min(len(text), 64)]).clip(max=text.documents[1])
        tokens, _, places = text.excerpt(np.zeros(1, np.int64), lengths)
        each = self._spelling.spell(tokens, places + np.arange(lengths[0]), np.ones(lengths[0], np.int64))
        sample = b"".join(filter(None, each)).decode(errors="ignore")
        parts = [part for cut in range(len(sample)) for part in (sample[:cut], "", sample[cut:])]
        if parts and self._encode(parts)[2].mean() < 0.9:
            raise ConfigError(
                "span fill in the middle needs a tokenizer that can spell any part of a text, as "
                f"byte-level BPE can. This one changes {sample[:40]!r} when that is cut in two."
            )

    def build(self, text: Text, request: FileRequest) -> tuple[Ints, Ints]:
        """Return the inputs, and the labels, which are one token on. Padding is 0, with the label -100."""
        numbers = epoch_order(request, self.count_rows(text))
        found = _pieces(
            text.documents, numbers, self._stride, self._spare, keys(row_rng(request), request.rows)
        )
        rows, firsts, starts, stops, lasts, piece_keys = found
        before, after = (starts - firsts).clip(max=self._reach), (stops < lasts) * (self._reach > 0)
        tokens, _, places = text.excerpt(starts - before, before + stops - starts + after, rows)
        ends = self._whole_characters(tokens, places, places + before + stops - starts, after > 0)
        starts = self._whole_characters(tokens, places, places + before, before > 0)
        # A document's own end token stays out of its suffix.
        has_end = (ends > starts) & (tokens[ends - 1] == self.vocabulary.ids.get("eos", -1))

        draws = uniform(RowRandom.generator(piece_keys.view(np.uint64)), (len(rows), 4))
        drawn = np.flatnonzero(draws[:, 0] < self._fim_rate)
        spelled = self._spelling.spell(tokens, starts[drawn], (ends - has_end - starts)[drawn])
        chosen, parts = [], list[str]()
        for piece, data, cuts in zip(
            drawn.tolist(), spelled, np.sort(draws[drawn, 2:]).tolist(), strict=True
        ):
            with suppress(UnicodeDecodeError):
                if own := data and data.decode():
                    a, b = (int(cut * (len(own) + 1)) for cut in cuts)
                    chosen.append(piece)
                    parts += own[:a], own[a:b], own[b:]
        encoded, sizes, is_same = self._encode(parts)
        layouts, edges = np.full(len(rows), PLAIN), np.zeros((len(rows), 4), np.int64)
        layouts[chosen] = is_same * np.where(draws[chosen, 1] < self._spm_rate, SPM, PSM)
        edges[chosen] = np.append(0, sizes.cumsum())[3 * np.arange(len(chosen))[:, None] + np.arange(4)]

        x, y = np.empty((2, request.rows, self._width), self.vocabulary.dtype)
        sentinels = np.array([self.sentinels[part] for part in PARTS])
        _lay_out(x, y, rows, tokens, starts, ends, has_end, layouts, encoded, edges, sentinels)
        return x, y

    def _whole_characters(
        self, tokens: NDArray[Any], limits: Numbers, edges: Numbers, may_move: NDArray[np.bool_]
    ) -> Numbers:
        moved, own = edges.copy(), np.flatnonzero(may_move)
        for back in range(self._reach, -1, -1):
            places = np.maximum(edges[own] - back, limits[own])
            moved[own] = np.where(self._spelling.starts_character[tokens[places]], places, moved[own])
        return moved

    def _encode(self, parts: list[str]) -> tuple[NDArray[Any], Numbers, NDArray[np.bool_]]:
        """Return the tokens, how many each part has, and whether each three still spell their text."""
        tokens, sizes = self._tokenizer.encode([*parts, ""], [0] * (len(parts) + 1))
        totals = sizes[:-1].reshape(-1, 3).sum(1)
        spelled = self._spelling.spell(tokens, totals.cumsum() - totals, totals)
        is_same = [own == "".join(parts[3 * n : 3 * n + 3]).encode() for n, own in enumerate(spelled)]
        return tokens, sizes[:-1], np.array(is_same, np.bool_)


@kernel
def _pieces(
    documents: Numbers, numbers: Numbers, stride: int, spare: int, keys: NDArray[np.uint64]
) -> Numbers:
    """Return six arrays. For each piece: its row, its document's start, its own start and stop, its
    document's stop, and a random key. Rows are `stride` slots each, with `spare` between documents.
    """
    found = [(0, 0, 0, 0, 0, 0) for _ in range(0)]
    for row, number in enumerate(numbers):
        low, high = 0, len(documents) - 1
        while low < high:  # The first document that ends after the row's start.
            middle = (low + high) // 2
            is_after = documents[middle + 1] + spare * middle > number * stride
            low, high = (low, middle) if is_after else (middle + 1, high)
        for d in range(low, len(documents) - 1):
            start, first, last = number * stride - spare * d, documents[d], documents[d + 1]
            if first >= start + stride:
                break
            key = np.int64(word(keys[row], d - low))
            found.append((row, first, max(start, first), min(start + stride, last), last, key))  # type: ignore[arg-type]
    return np.ascontiguousarray(np.array(found).T)


@kernel
def _lay_out(
    x: Ints,
    y: Ints,
    rows: Numbers,
    tokens: NDArray[Any],
    starts: Numbers,
    ends: Numbers,
    has_end: NDArray[np.bool_],
    layouts: Numbers,
    encoded: NDArray[Any],
    edges: Numbers,
    sentinels: Numbers,
) -> None:
    """Write each row's pieces. One that has outgrown what is left of the row stays as it was."""
    line, bounds = np.empty(x.shape[1] + 1, x.dtype), np.searchsorted(rows, np.arange(len(x) + 1))
    for i in range(len(x)):
        at, room = (
            0,
            len(line) - (ends[bounds[i] : bounds[i + 1]] - starts[bounds[i] : bounds[i + 1]]).sum(),
        )
        for n in range(bounds[i], bounds[i + 1]):
            plain, (p, m, s, stop) = tokens[starts[n] : ends[n]], edges[n]
            other_end = plain[len(plain) - int(has_end[n] and plain[-1] != sentinels[3]) :]
            gain = stop - p + len(sentinels) + len(other_end) - len(plain)
            if layouts[n] == PLAIN or gain > room:
                at = _put(line, at, plain)
                continue
            room, lead = room - gain, m if layouts[n] == PSM else p
            for k, (first, last) in enumerate(((p, lead), (s, stop), (lead, s))):
                line[at] = sentinels[k]
                at = _put(line, at + 1, encoded[first:last])
            line[at] = sentinels[3]
            at = _put(line, at + 1, other_end)
        size = max(at - 1, 0)
        _put(x[i], 0, line[:at][: x.shape[1]])
        _put(y[i], 0, line[1:at])
        x[i, at:], y[i, size:] = 0, IGNORE_INDEX


@kernel
def _put(line: Ints, at: int, tokens: NDArray[Any]) -> int:
    out = line[at:]
    for j in range(len(tokens)):
        out[j] = tokens[j]
    return at + len(tokens)
