"""Tokenize with gigatoken, which is tens of times faster, wherever it gives the ids that `tokenizers` does.

It has its own Unicode tables, and so divides words otherwise around characters that are new to one of the
two. Each character is therefore tried out when it is first met, and text that has a doubtful one goes to
`tokenizers`. Besides that, a sample of all text is compared.
"""

import logging
import sys
import threading
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

log = logging.getLogger("batchspool")

Reference = Callable[[Sequence[str]], list[NDArray[np.uint32]]]
SAMPLE_CHARS, SAMPLE_EVERY_CHARS = 384, 1 << 18
RENEW_CHARS = 1 << 27
"""It remembers every word that it has met, so it is loaded afresh after this much text."""
_UNTRIED, _SAFE, _DOUBTFUL = 0, 1, 2
_TRIAL = "{0}'s {0}1{0}. {0}a{0}\u0323\u0301  {0}\n"


class Accelerator:
    def __init__(self, source: str, reference: Reference) -> None:
        import gigatoken

        # Without its special tokens, it takes text that spells one as ordinary text.
        described = msgspec.json.decode(source, type=dict[str, msgspec.Raw])
        added = msgspec.json.decode(described["added_tokens"])
        plain = msgspec.json.encode(
            described | {"added_tokens": [own for own in added if not own["special"]]}
        )
        self._added = [token["content"] for token in added]
        self._normalizes = bytes(described["normalizer"]) != b"null"
        self._load: Callable[[], Any] = lambda: gigatoken.Tokenizer.from_json(plain).backend
        self._backend, self._reference = self._load(), reference
        self._turn, self._chars = threading.Lock(), 0
        self._verdicts = np.full(sys.maxunicode + 1, _UNTRIED, np.uint8)
        self._verdicts[:128] = _SAFE

    @classmethod
    def load(cls, source: str, reference: Reference) -> "Accelerator | None":
        """Return one for a `tokenizer.json`, unless gigatoken is missing, refuses it, or gets it wrong."""
        try:
            accelerator = cls(source, reference)
        except (ImportError, RuntimeError, ValueError) as error:
            log.debug("Tokenizing without gigatoken: %s", error)
            return None
        trials = [_TRIAL.format(text) for text in [*map(chr, range(128)), *accelerator._added, " " * 70]]
        trials += ["", " ", "It's 1234567.89, they'LL say:\r\n\r\n\tx_y = HTTPServer(a[0])  \n"]
        if not all(accelerator._agreement(trials)):
            return None
        if accelerator._normalizes:  # Whether two characters compose shows in no trial of one.
            pairs = [unicodedata.normalize("NFD", chr(point)) for point in range(0x80, 0x20000)]
            pairs = [pair for pair in pairs if len(pair) > 1 and not "\u1100" <= pair[0] <= "\u11ff"]
            for pair, is_safe in zip(pairs, accelerator._agreement(pairs), strict=True):
                if not is_safe:
                    accelerator._verdicts[ord(pair[-1])] = _DOUBTFUL
        return accelerator

    def encode(self, texts: Sequence[str]) -> list[NDArray[np.uint32]]:
        rows = self._encode(texts)
        if doubtful := self._doubtful(texts):
            for number, row in zip(doubtful, self._reference([texts[n] for n in doubtful]), strict=True):
                rows[number] = row
        return rows

    def agrees_on(self, texts: Sequence[str]) -> bool:
        """Compare excerpts from all over the texts, and at least one."""
        ends = np.cumsum([len(text) for text in texts])
        count = int(ends[-1]) // SAMPLE_EVERY_CHARS + 1
        places = (np.arange(count) * 2 + 1) * ends[-1] // (2 * count)
        excerpts = []
        for place, number in zip(places, np.searchsorted(ends[:-1], places, "right"), strict=True):
            start = max(place - ends[number] + len(texts[number]) - SAMPLE_CHARS // 2, 0)
            excerpts.append(texts[number][start : start + SAMPLE_CHARS])
        if all(map(np.array_equal, self.encode(excerpts), self._reference(excerpts))):
            return True
        log.warning("gigatoken differs from `tokenizers` on this text, so the slower one is used.")
        return False

    def _encode(self, texts: Sequence[str]) -> list[NDArray[np.uint32]]:
        with self._turn:
            if self._chars > RENEW_CHARS:
                self._backend, self._chars = self._load(), 0
            self._chars += sum(map(len, texts))
            return list(map(self._backend.encode, texts))

    def _agreement(self, texts: list[str]) -> list[bool]:
        return list(map(np.array_equal, self._encode(texts), self._reference(texts)))

    def _doubtful(self, texts: Sequence[str]) -> list[int]:
        """Return the numbers of the texts that have a character on which the two may differ."""
        numbers = [number for number, text in enumerate(texts) if not text.isascii()]
        if not numbers:
            return []
        points = np.frombuffer("".join(texts[n] for n in numbers).encode("utf-32-le"), "<u4")
        places = np.flatnonzero(points > 127)
        points = points[places]
        if new := np.unique(points[self._verdicts.take(points) == _UNTRIED]).tolist():
            agreed = self._agreement([_TRIAL.format(chr(point)) for point in new])
            for point, is_safe in zip(new, agreed, strict=True):
                # One that Python does not know was not among the pairs that were tried.
                is_safe &= not (self._normalizes and unicodedata.category(chr(point)) == "Cn")
                self._verdicts[point] = _SAFE if is_safe else _DOUBTFUL
        ends = np.cumsum([len(texts[n]) for n in numbers])
        owners = np.searchsorted(ends, places[self._verdicts.take(points) == _DOUBTFUL], "right")
        return [numbers[owner] for owner in np.unique(owners)]
