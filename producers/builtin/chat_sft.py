"""Rows of chats, packed or padded, that go straight into a Hugging Face model."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.errors import CorpusError
from ...common.extras import require
from ...common.format.schema import narrowest
from ...common.kernels import Ints, kernel
from ...common.protocol.directory import SPLITS
from ...packing.plan import Numbers, plan_packing
from ...packing.sequences import write_item, write_padding
from ..base import DataProviderBase, FileRequest, schema
from ..fingerprint import content_of
from ..sources.cache import StoreWriter, open_store
from ..sources.chat.report import describe, report_of
from ..sources.chat.settings import ChatSettings
from ..sources.corpus import LAYOUT_VERSION, file_contents
from ..sources.files import report_left_out, split_files
from ..sources.format_1 import format_1_contents
from ..sources.leaks import Documents, covered_before
from ..sources.readers import kind_of
from ..sources.vocabulary import Vocabulary
from ..steps.masking import IGNORE_INDEX
from ..steps.order import epoch_order, order_key

log = logging.getLogger("batchspool")

PREPARATION_VERSION = 2
"""Raise it whenever the same chat would get other tokens or labels. It is in the cache's key alone, so
that states from before a mend still load."""
_MENDING = ("columns", "bad_records", "allow_unprinted")
"""Format 1 had none of these, and accepted files that now need them."""
_PREPARING = {
    *_MENDING,
    "template_arguments",
    "block_size",
    "encoding",
    "too_long",
    "train_on",
    "val_fraction",
}


@kernel
def write_rows(
    ids: Ints,
    labels: Ints,
    positions: Ints,
    used: Numbers,
    rows: Numbers,
    firsts: Numbers,
    chats: Numbers,
    offsets: Numbers,
    tokens: NDArray[Any],
    scored: NDArray[np.bool_],
    pad_id: int,
) -> None:
    """Row `r` of the plan holds `chats[firsts[r]:firsts[r + 1]]`."""
    for i, row in enumerate(rows):
        start = 0
        for chat in chats[firsts[row] : firsts[row + 1]]:
            source, counts = tokens[offsets[chat] : offsets[chat + 1]], scored[offsets[chat] :]
            write_item(ids[i, start:], positions[i, start:], source)
            out = labels[i, start:]
            for j in range(len(source)):
                token = source[j]
                out[j] = token if counts[j] else IGNORE_INDEX
            start += len(source)
        write_padding(ids[i, start:], positions[i, start:], pad_id)
        labels[i, start:], used[i] = IGNORE_INDEX, start


class ChatSFT(DataProviderBase):
    """`labels` equal `input_ids` in the assistant's turns and are -100 elsewhere. The model shifts them."""

    type_name = "chat_sft"

    class Config(ChatSettings):
        pass

    config: Config

    @classmethod
    def content_settings(cls, config: Any) -> dict[str, Any]:
        return super().content_settings(config) | file_contents(config) | {"masking": 1}

    @classmethod
    def format_1_settings(cls, config: Any) -> Mapping[str, Any]:
        return format_1_contents(config) | dict.fromkeys(_MENDING)

    @property
    def prepared_documents(self) -> Documents:
        """What a mixture compares with its other sources."""
        arrays = self._chats.arrays
        spans = {split: arrays["offsets"][arrays[split][:, None] + [0, 1]] for split in SPLITS}
        return Documents(self._chats.name, arrays["tokens"], spans, divisible=False)

    def setup(self) -> None:
        config = self.config
        files, left_out = split_files(config.corpus, config.val_corpus)
        every = [*files["train"], *files["val"]]
        if others := [file for file in every if kind_of(file) not in ("json", "parquet")]:
            raise CorpusError(
                f"{others[0]} is not a .json, .jsonl or .parquet file. Rename it, or name only the "
                'chats with a glob such as "data/*.jsonl".'
            )

        def prepare(out: StoreWriter) -> dict[str, Any]:
            require("transformers", "hf")
            from ..sources.chat.prepare import Preparation

            report_left_out(left_out)
            return Preparation(config).write(out, files)

        inputs = [file_contents(config), config.tokenizer_as_loaded(), content_of(config.chat_template)]
        key = [
            LAYOUT_VERSION,
            PREPARATION_VERSION,
            inputs,
            config.model_dump(mode="json", include=_PREPARING),
        ]
        self._chats = open_store("chats", key, every, prepare)
        self._leak = config.leak_in(self.prepared_documents)
        self._plan = open_store(
            "rows", [self._chats.name, config.packing, self._leak.key], [], self._plan_rows
        )
        rows = self._plan.facts["rows_per_epoch"]
        self._report = report_of(self._chats.facts, self._leak, rows, config)
        log.info(describe(self._report, rows, config.batch_size))
        self._vocabulary = Vocabulary(**self._chats.facts["vocabulary"])
        self._pad_id = self._vocabulary.ids.get("pad", self._vocabulary.ids.get("eos", 0))
        self._keys = {split: order_key(config.seed, split) for split in SPLITS}

    def _plan_rows(self, out: StoreWriter) -> dict[str, Any]:
        size, packing, arrays = self.config.block_size, self.config.packing, self._chats.arrays
        rows = {}
        for split in SPLITS:
            chats = arrays[split]
            chats = chats[
                np.diff(covered_before(self._leak.spans, self.prepared_documents.spans[split]))[:, 0] == 0
            ]
            if packing == "none":
                starts = np.arange(len(chats)) * size
            else:
                starts = plan_packing(np.diff(arrays["offsets"])[chats], size, packing).starts
            order, rows[split] = np.argsort(starts), int(starts.max()) // size + 1
            out.append(f"{split}_chats", chats[order], np.int64)
            out.append(split, np.searchsorted(starts[order], np.arange(rows[split] + 1) * size), np.int64)
        return {"rows_per_epoch": rows}

    def build_meta(self) -> dict[str, Any]:
        row, facts = ("int64", self.config.block_size), self._chats.facts
        third = "attention_mask" if self.config.packing == "none" else "position_ids"
        return {
            **self._vocabulary.meta(),
            **self._plan.facts,
            "preparation": self._report,
            "left_out_of_train": self._leak.counts,
            "training_type": "SFT",
            "ignore_index": IGNORE_INDEX,
            "pad_token_id": self._pad_id,
            "tokenizer_name": self.config.tokenizer,
            **{key: facts[key] for key in ("prompt_format", "stop_token_ids", "tokenizer_options")},
            "batch_schema": schema(input_ids=row, labels=row, **{third: row}),
        }

    def sample_file(self, request: FileRequest) -> Mapping[str, Any]:
        request.accept_controls()
        split, size, arrays = request.split, self.config.block_size, self._chats.arrays
        firsts, chats = self._plan.arrays[split], self._plan.arrays[f"{split}_chats"]
        rows = epoch_order(request.first_row, request.rows, len(firsts) - 1, self._keys[split])
        ids = np.empty((request.rows, size), self._vocabulary.dtype)
        labels, positions = np.empty_like(ids), np.empty(ids.shape, narrowest(0, size - 1))
        used = np.empty(request.rows, np.int64)
        cached = (arrays["offsets"], arrays["tokens"], arrays["scored"])
        write_rows(ids, labels, positions, used, rows, firsts, chats, *cached, self._pad_id)
        if self.config.packing != "none":
            return {"input_ids": ids, "labels": labels, "position_ids": positions}
        seen = np.arange(size, dtype=np.int32) < used[:, None].astype(np.int32)
        return {"input_ids": ids, "labels": labels, "attention_mask": seen.view(np.int8)}
