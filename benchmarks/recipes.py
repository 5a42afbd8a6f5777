"""The recipes end to end, against their usual collators behind a `DataLoader`.

Peers start from tokens in memory. Batches are 16 x 1024, or 16 x 512 for BERT and T5.
"""

import itertools
import statistics
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from batchspool.producers import load_config, load_provider, steps
from batchspool.producers.sources import hub

from .harness import Row, isolated, queued, read_corpus, scratch, speed, timed
from .packing import SMOLLM, write_chats
from .peers import behind_dataloader, compare
from .real_text import documents, write_shards
from .tokenizing import GPT2

ROWS = 16
T5 = Path(__file__).parent.parent / "examples/span_corruption.toml"


def run(corpus):
    with scratch() as folder:
        code = write_shards(folder / "code", [text for text in documents()[:6000] if len(text) < 8000], 1)
        chats = write_chats(folder / "chats.jsonl", read_corpus(corpus), 3000)

        def config(name, source, width, *options):
            sizes = [f"corpus={source}", f"batch_size={ROWS}", f"block_size={width}"]
            return load_config(name, [*sizes, *options])

        for title, own, collator in [
            ("Packed documents", config("packed_lm", code, 1024, f"tokenizer={GPT2}"), flattening),
            ("`bert_mlm`", config("bert_mlm", corpus, 512), bert_masking),
            ("`bert_whole_word`", config("bert_whole_word", corpus, 512), bert_masking),
            ("`block_diffusion`", config("block_diffusion", corpus, 1024, f"tokenizer={GPT2}"), noising),
            ("`chat_diffusion`", config("chat_diffusion", chats, 1024), noising),
            ("`chat_sft` with `repack`", config("chat_sft", chats, 1024, "repack=true"), flattening),
            ("T5's span corruption", config(T5, corpus, 512), span_corruption),
        ]:
            tokens = ROWS * own.stream["block_size"]
            yield compare(title, own, partial(peer, collator), tokens, seconds=0.6, steps=100)
        for name in (GPT2, SMOLLM):
            own = config("fim_span", code, 1024, f"tokenizer={name}", "batches_per_file=16")
            ours, title = (
                speed(queued, ROWS * 1024, own, steps=0),
                f"`fim_span` with {name.partition('/')[2]}",
            )
            yield Row(f"{title}, against its tokenizer", ours.tokens_per_s, isolated(encoding, own))
    yield Row("Planning 200,000 documents, against `pack_dataset`", *isolated(planning))


@contextmanager
def peer(collator, config, workers):
    provider = load_provider(config)
    examples, collate = collator(provider)
    batches = itertools.cycle(
        examples[start : start + ROWS] for start in range(0, len(examples) - ROWS + 1, ROWS)
    )
    yield behind_dataloader(lambda: collate(next(batches)), workers)


def first_rows(provider):
    batches = [provider.batch("train", number) for number in range(16)]
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def flattening(provider):
    """`DataCollatorWithFlattening`, on rows that are planned already."""
    from transformers import DataCollatorWithFlattening

    rows, collator, examples = first_rows(provider), DataCollatorWithFlattening(), []
    for ids, positions in zip(rows.get("x", rows.get("input_ids")), rows["position_ids"], strict=True):
        pieces = ids.tensor_split((positions == 0).nonzero()[1:, 0])
        examples.append([{"input_ids": piece.tolist()} for piece in pieces])
    return examples, lambda some: collator([piece for row in some for piece in row])


def bert_masking(provider):
    """`DataCollatorForLanguageModeling`, on wrapped rows of one length."""
    from transformers import DataCollatorForLanguageModeling

    tokenizer, is_whole = (
        hub.load_tokenizer(provider.config.tokenizer_path),
        provider.config.unmasking_stages,
    )
    options = {"return_special_tokens_mask": True, "return_offsets_mapping": bool(is_whole)}
    options |= {"return_attention_mask": False, "return_token_type_ids": False, "return_tensors": "np"}
    text = read_corpus(provider.config.corpus[0])
    parts = [text[start : start + 4000] for start in range(0, len(text) - 4000, 4000)][:256]
    rows = tokenizer(parts, truncation=True, padding="max_length", max_length=512, **options)
    examples = [{key: own[n] for key, own in rows.items()} for n in range(len(parts))]
    whole = {"whole_word_mask": True, "mask_replace_prob": 1, "random_replace_prob": 0} if is_whole else {}
    return examples, DataCollatorForLanguageModeling(tokenizer, **whole)


def noising(provider):
    """A few torch operations on a whole batch of ready rows, as in LLaDA's and BD3-LM's training loops."""
    rows, meta = first_rows(provider), provider.own_meta
    size, clean = meta.get("block_length", 1024), torch.where(rows["y"] < 0, rows["x"], rows["y"])

    def collate(examples):
        ids, replies = map(torch.stack, zip(*examples, strict=True))
        t = (1 - 0.999 * torch.rand(ROWS, 1024 // size)).repeat_interleave(size, 1)
        picked = (torch.rand(ids.shape) < t) & (torch.arange(1024) >= 1024 - replies[:, None])
        x, y = ids.masked_fill(picked, meta["mask_token_id"]), ids.masked_fill(~picked, -100)
        return {"x": x, "y": y, "t": t[:, 0].clone() if size == 1024 else t, "length": replies}

    return list(zip(clean, rows.get("reply_length", rows.get("length")), strict=True)), collate


def span_corruption(provider):
    """NumPy, with the spans drawn row by row as in transformers' example, and the rest on whole batches."""
    tokens, length, rng = (
        provider.tokens_of("train").astype(np.int64),
        provider.length,
        np.random.default_rng(),
    )
    sentinels, end = np.array(provider.sentinels), provider.own_meta["eos_token_id"]

    def parts(total):
        return np.diff([0, *np.sort(rng.choice(total - 1, len(sentinels) - 1, replace=False)) + 1, total])

    def replaced(ids, hidden):
        is_first = hidden & np.diff(hidden, prepend=False)
        ids = ids.copy()
        ids[is_first] = np.tile(sentinels, ROWS)
        return F.pad(torch.from_numpy(ids[is_first | ~hidden].reshape(ROWS, -1)), (0, 1), value=end)

    def collate(examples):
        spans = [np.stack([parts(length - provider.noise), parts(provider.noise)], 1) for _ in examples]
        is_noise = np.tile([False, True], ROWS * len(sentinels)).repeat(np.ravel(spans)).reshape(ROWS, -1)
        return {"input_ids": replaced(examples, is_noise), "labels": replaced(examples, ~is_noise)}

    return tokens[: len(tokens) // length * length].reshape(-1, length), collate


def encoding(config):
    """Return the millions of tokens a second of `encode_batch_fast` on all cores, on the text of rows."""
    provider = load_provider(config)
    backend, tokens = (
        hub.load_tokenizer(provider.config.tokenizer_path).backend_tokenizer,
        provider.tokens_of("train"),
    )
    texts = backend.decode_batch(tokens[: 1000 * 1024].reshape(1000, -1).tolist())
    return 1.024 / statistics.median(timed(backend.encode_batch_fast, texts) for _ in range(3))


def planning():
    """Lengths are lognormal, and one document in ten is longer than a row of 2,048."""
    import datasets
    import pyarrow as pa
    from trl import pack_dataset

    datasets.disable_progress_bars()
    offsets = np.cumsum([0, *np.random.default_rng(0).lognormal(6.3, 1, 200_000).astype(np.int64) + 1])
    text = steps.Text(np.ones(offsets[-1], np.uint16), offsets, steps.Vocabulary(50_000))
    dataset = datasets.Dataset(pa.table({"input_ids": pa.ListArray.from_arrays(offsets, text.tokens)}))
    plans = [lambda: steps.plan_pieces(text, 2048), lambda: pack_dataset(dataset, 2048, "bfd_split")]
    return [len(text) / 1e6 / statistics.median(timed(plan) for _ in range(3)) for plan in plans]
