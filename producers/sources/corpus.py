"""A corpus, prepared on first use and then read by every worker, and the providers that read one."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any, ClassVar

from numpy.typing import NDArray

from ...common.errors import CorpusError
from ...common.format.meta import IGNORE_INDEX
from ...common.protocol.directory import check_split
from ..base import DataProviderBase, FileRequest, Origins
from . import sharing
from .cache import StoreWriter, open_store
from .contents import File
from .documents import Shape, TextRecipe, characters_of, is_one_text, key_of
from .format_1 import format_1_contents
from .leaks import Documents, Leak, find_leaks
from .preparing import prepare_shards
from .settings import CorpusSettings, FileSettings
from .shards import Recipe, identity_of
from .splits import write_view, write_without
from .table import Table
from .text import Vocabulary
from .view import StoredText, View

log = logging.getLogger("batchspool")

_ENDS_OF_TURNS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>")
_ENDS_OF_TEXTS = ("<|endoftext|>", "<|end_of_text|>", "<eos>")

RecipeFor = Callable[[list[File], Mapping[str, Any] | None], Recipe]
"""Returns the recipe, from all the files and, once the corpus has been prepared, its facts."""


class Corpus:
    """A prepared corpus of text or chats, without any held-out text that its train split had.

    Args:
        key: All that the recipe depends on, besides the files.
        roles: Special tokens, such as "mask", to add to the vocabulary if it lacks them. A `mask_token`
            among the settings takes that role.
    """

    def __init__(
        self,
        settings: FileSettings,
        key: Any,
        recipe_for: RecipeFor,
        shape: Shape,
        roles: tuple[str, ...] = (),
    ) -> None:
        listing = settings.list_files()
        listing.report()
        files = listing.files
        flat = [file for own in files.values() for file in own]
        self.has_card = files != listing.listed
        separated = {split: shape.joined and not is_one_text(own) for split, own in files.items()}
        first_recipe = cache(partial(recipe_for, flat, None))

        @cache
        def prepare() -> None:
            prepare_shards(first_recipe(), flat)

        def build(out: StoreWriter) -> dict[str, Any]:
            share = settings.held_out_share
            return write_view(out, first_recipe(), files, separated, share, by_line=shape.by_line)

        if sharing.is_chosen():  # `batchspool prepare` also sees to shards that have gone missing.
            prepare()
        identities = [[split, list(map(identity_of, own))] for split, own in files.items()]
        key = [key, identities, shape.joined, shape.by_line, settings.held_out_share]
        store = open_store("corpus", key, build, before=prepare)
        self.facts = store.facts
        table = Table(
            recipe_for(flat, self.facts), flat, store["starts"], store["shards"], store["checksums"]
        )
        self.documents = Documents(whole := View(store, table, flat), has_val_corpus=len(files) > 1)
        """As they were read, leaks and all."""
        self.leak = settings._leak or (find_leaks([self.documents])[0] if len(files) > 1 else Leak.none())
        if self.leak.counts["tokens"]:
            log.info(self.leak.describe())
        if len(spans := self.leak.spans):
            store = open_store(
                "corpus", [store.name, self.leak.key], lambda out: write_without(out, whole, spans)
            )
        self.view = View(store, table, flat) if len(spans) else whole
        vocabulary = Vocabulary(**self.facts["vocabulary"])
        if (mask := getattr(settings, "mask_token", None)) is not None and "mask" in roles:
            vocabulary = vocabulary.with_role("mask", vocabulary.id_of(mask, "mask_token"))
        self.vocabulary = vocabulary.with_roles(roles)
        self.splits = {split: StoredText(self.view, split, self.vocabulary) for split in self.view.parts}


def open_corpus(settings: CorpusSettings, shape: Shape, roles: tuple[str, ...] = ()) -> Corpus:
    """Open a corpus of text or of token ids."""
    base = key_of(settings, shape)

    def recipe_for(files: list[File], facts: Mapping[str, Any] | None) -> Recipe:
        characters = (
            facts["vocabulary"]["codec"].get("characters", "")
            if facts
            else characters_of(files, settings, shape)
        )
        return TextRecipe(settings, shape, characters, base)

    corpus = Corpus(settings, [base, settings.alphabet], recipe_for, shape, roles)
    if shape.joined and settings.separator is None and len(corpus.view.documents) > 3:
        _remark_on_end_of_turn(corpus.vocabulary)
    return corpus


def _remark_on_end_of_turn(vocabulary: Vocabulary) -> None:
    """An instruct model's tokenizer calls the end of a turn its end token."""
    source = vocabulary.codec.get("tokenizer_json", "")
    if any(f'"{name}"' in source for name in _ENDS_OF_TURNS):
        known = vocabulary.ids_by_text
        turn = next(
            (name for name in _ENDS_OF_TURNS if known.get(name, -1) == vocabulary.ids.get("eos")), None
        )
        if turn and (text := next((name for name in _ENDS_OF_TEXTS if name in known), None)):
            log.info(
                'Documents end in %s, which ends a chat\'s turn. For pretraining, set separator = "%s".',
                turn,
                text,
            )


class FileProvider(DataProviderBase):
    """The base of providers that read a corpus, whether of text or of chats."""

    config: FileSettings

    @cached_property
    def corpus(self) -> Corpus:
        raise NotImplementedError

    @classmethod
    def content_settings(cls, config: Any) -> dict[str, Any]:
        settings = super().content_settings(config)
        listing = config.list_files()
        for split in listing.listed:
            key = {"train": "corpus", "val": "val_corpus"}.get(split, f"splits.{split}")
            settings[key] = listing.content_of(split)
        return settings | {"tokenizer": config.tokenizer_content()}

    @classmethod
    def format_1_settings(cls, config: Any) -> Mapping[str, Any]:
        return format_1_contents(config)

    @cached_property
    def split_names(self) -> Sequence[str]:
        has_val = self.config.val_corpus or self.config.val_fraction
        return ["train", *["val"] * bool(has_val), *self.config.splits]

    def text_of(self, split: str, at_least: int = 1) -> StoredText:
        """Return a split, for the steps. Raises `CorpusError` if it has fewer than `at_least` tokens."""
        text = self.corpus.splits[check_split(split, list(self.corpus.splits))]
        if len(text) < at_least:
            raise CorpusError(
                f"the {split} split has {len(text):,} tokens, but block_size = "
                f"{self.config.block_size:,} needs {at_least:,}. Use a longer corpus or a smaller "
                "block_size, or change val_fraction."
            )
        return text

    def tokens_of(self, split: str, at_least: int = 1) -> NDArray[Any]:
        """Return a split's token ids as one read-only run, unsigned and as narrow as they fit.

        For a large corpus this may be a copy in the cache, which the steps and `text_of` do not need.
        """
        return self.text_of(split, at_least).tokens

    def row_origins(self, request: FileRequest, rows: Sequence[int]) -> list[Origins]:
        """Build the file, and note what the steps read for each row."""
        text = self.text_of(request.split)
        trace: list[Any] = []
        text.trace = trace
        try:
            self.sample_file(request)
        finally:
            text.trace = None
        counts = {len(starts) if owners is None else owners[-1] + 1 for starts, _, owners in trace}
        if counts != {request.rows}:
            return super().row_origins(request, rows)
        found: dict[int, Origins] = {row: [] for row in rows}
        for starts, lengths, owners in trace:
            for start, length, row in zip(
                starts, lengths, range(len(starts)) if owners is None else owners, strict=True
            ):
                if row in found:
                    found[row] += [own for own in text.origins(start, length) if own not in found[row]]
        return [found[row] for row in rows]

    def build_meta(self) -> dict[str, Any]:
        mended = {"mended": "without its card"} if self.corpus.has_card else {}
        return self.corpus.vocabulary.meta() | {
            **mended,
            "ignore_index": IGNORE_INDEX,
            "corpus_tokens": {split: len(text) for split, text in self.corpus.splits.items()},
            "left_out_of_train": self.corpus.leak.counts,
        }


class CorpusProvider(FileProvider):
    """Subclass this for the corpus settings, `self.text_of(split)`, and the vocabulary in `meta`."""

    class Config(CorpusSettings):
        pass

    config: Config

    needs_tokens: ClassVar[tuple[str, ...]] = ()
    """Roles, such as "mask" and "pad", that get an id of their own if the tokenizer has none."""

    @cached_property
    def corpus(self) -> Corpus:
        return open_corpus(self.config, Shape(joined=True), self.needs_tokens)
