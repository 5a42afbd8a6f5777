"""Rows of chats, packed or padded, that go straight into a Hugging Face model."""

import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ...common.format.stream import digest
from .. import steps
from ..base import FileRequest, schema
from ..fingerprint import content_of
from ..sources.chat.prepare import ChatRecipe
from ..sources.chat.settings import ChatSettings
from ..sources.corpus import Corpus, FileProvider
from ..sources.documents import Shape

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
    "csv_quotes",
    "too_long",
    "train_on",
}


class ChatSFT(FileProvider):
    """`labels` equal `input_ids` in the assistant's turns and are -100 elsewhere. The model shifts them."""

    type_name = "chat_sft"
    size_independent = True
    recipe: ClassVar[type[ChatRecipe]] = ChatRecipe
    needs_tokens: ClassVar[tuple[str, ...]] = ()

    class Config(ChatSettings):
        pass

    config: Config

    @classmethod
    def content_settings(cls, config: Any) -> dict[str, Any]:
        return super().content_settings(config) | {"masking": 1}

    @classmethod
    def format_1_settings(cls, config: Any) -> Mapping[str, Any]:
        return {**super().format_1_settings(config), **dict.fromkeys(_MENDING)}

    @cached_property
    def corpus(self) -> Corpus:
        settings = self.config.model_dump(mode="json", include=_PREPARING)
        tokenizer = [self.config.tokenizer_content(), self.config.tokenizer_as_loaded()]
        template = content_of(self.config.chat_template)
        key = digest([PREPARATION_VERSION, self.recipe.__name__, tokenizer, template, settings])
        recipe = self.recipe(self.config, key)
        shape = Shape(False, recipe.has_sides or self.config.train_on == "each")
        return Corpus(self.config, key, lambda files, facts: recipe, shape, self.needs_tokens)

    def setup(self) -> None:
        config, corpus, ids = self.config, self.corpus, self.corpus.vocabulary.ids
        self._plans = {
            split: steps.plan_rows(
                text, config.block_size, config.packing, by_line=config.train_on == "each"
            )
            for split, text in corpus.splits.items()
        }
        self._repacking = steps.Repacking(corpus.splits["train"], self._plans["train"])
        self._rows = {split: plan.rows for split, plan in self._plans.items()}
        self._pad_id = ids.get("pad", ids.get("eos", 0))
        self._report = report_of(corpus, self._rows, config)
        log.info(describe(self._report, self._rows, config.batch_size))

    def build_meta(self) -> dict[str, Any]:
        row, facts = ("int64", self.config.block_size), self.corpus.facts
        third = "attention_mask" if self.config.packing == "none" else "position_ids"
        return super().build_meta() | {
            "training_type": "SFT",
            "rows_per_epoch": self._rows,
            "preparation": self._report,
            "pad_token_id": self._pad_id,
            "tokenizer_name": self.config.tokenizer,
            **{key: facts[key] for key in ("prompt_format", "stop_token_ids", "tokenizer_options")},
            "batch_schema": schema(input_ids=row, labels=row, **{third: row}),
        }

    def choose_rows(self, request: FileRequest) -> tuple[steps.RowPlan, NDArray[np.int64]]:
        """Return a plan, and the numbers that the request's rows have in it."""
        if self.config.repack and request.split == "train":
            return self._repacking.plan_for(request), np.arange(request.rows)
        return self._plans[request.split], steps.epoch_order(request, self._rows[request.split])

    def sample_file(self, request: FileRequest) -> Mapping[str, Any]:
        request.accept_controls()
        rows = steps.pack(self.text_of(request.split), *self.choose_rows(request), self._pad_id)
        fields = {"input_ids": rows.tokens, "labels": steps.label(rows)}
        if self.config.packing != "none":
            return fields | {"position_ids": rows.positions}
        seen = np.arange(self.config.block_size, dtype=np.int32) < rows.lengths[:, None].astype(np.int32)
        return fields | {"attention_mask": seen.view(np.int8)}


_DROPPED = {
    "no_reply": "with no reply to train on",
    "too_long": "too long",
    "same_replies": "with two equal replies",
    "marked_bad": "marked as bad answers",
    "skipped": "skipped as bad records",
    "in_validation": "also in validation",
}
_REMARKS = {
    "typed_control_tokens": "spell a control token in their text. It becomes that token.",
    "partly_printed": "have tools, reasoning or words that the template does not print.",
    "earlier_reasoning": "have reasoning before the last reply, which the template leaves out.",
}


def report_of(corpus: Corpus, rows: Mapping[str, int], settings: ChatSettings) -> dict[str, Any]:
    """Return the report, from the facts of the chats' cache entry and the rows in each split."""
    facts, leak = corpus.facts, corpus.leak
    counts = facts["counts"] | {"in_validation": leak.counts["documents"]}
    if settings.train_on == "each":  # Then replies are counted, and each is a line of its chat.
        lines = (text.lines for text in corpus.splits.values() if text.lines is not None)
        counts["in_validation"] = counts["kept"] - sum(len(own) - 1 for own in lines)
    return {
        "kept": counts["kept"] - counts["in_validation"],
        **{key: counts.get(key, 0) for key in (*_DROPPED, "truncated", *_REMARKS)},
        "loss_share": counts["scored_tokens"] / counts["tokens"],
        "row_fill": (counts["tokens"] - leak.counts["tokens"]) / (settings.block_size * sum(rows.values())),
        "metadata_fields": facts["metadata_fields"],
        "first_skipped": facts["first_skipped"],
        "fewer_rows_than_a_batch": [split for split, count in rows.items() if count < settings.batch_size],
    }


def describe(report: Mapping[str, Any], rows: Mapping[str, int], batch_size: int) -> str:
    causes = ", ".join(f"{report[key]:,} {cause}" for key, cause in _DROPPED.items() if report[key])
    lines = [
        f"Chats: {report['kept']:,} kept ({report['truncated']:,} of them truncated), "
        f"{sum(report[key] for key in _DROPPED):,} dropped{f' ({causes})' * bool(causes)}.",
        f"Rows: {' and '.join(f'{count:,} {split}' for split, count in rows.items())}, "
        f"{report['row_fill']:.1%} full. {report['loss_share']:.1%} of the tokens carry a loss.",
    ]
    lines += [
        f"{split} has fewer rows than a batch ({rows[split]:,} against {batch_size:,}), so each of its "
        "batches repeats rows."
        for split in report["fewer_rows_than_a_batch"]
    ]
    lines += [f"{report[key]:,} chats {remark}" for key, remark in _REMARKS.items() if report[key]]
    if report["metadata_fields"]:
        lines.append(f"Taken for metadata, and not trained on: {', '.join(report['metadata_fields'])}.")
    if report["first_skipped"]:
        lines.append(f"The first that was skipped: {report['first_skipped']}.")
    return "\n".join(lines)
