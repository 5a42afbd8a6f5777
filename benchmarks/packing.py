"""Packing and chat preparation, against TRL on the same cores."""

import json
import os
import statistics
import time

import numpy as np
import torch

from batchspool.packing import WordPacking, pack_sequences
from batchspool.producers import ByteWords, ChatSFT
from batchspool.producers.sources import hub
from batchspool.trainer.tasks.words import ByteDecoder

from .harness import Row, isolated, read_corpus, scratch, timed

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = 50_000


def run(corpus):
    (ours, our_fill), (peer, peer_fill) = isolated(pack_both)
    yield Row("Packing 200,000 items into rows of 2,048, against `pack_dataset`", ours, peer)
    yield Row("Fill of those rows", 100 * our_fill, None, "%")
    yield Row("Fill of `pack_dataset`'s rows", 100 * peer_fill, None, "%")
    packed_s, padded_s = isolated(decoder_steps, corpus)
    yield Row("Training step of the byte decoder, against padded", 1e3 * packed_s, 1e3 * padded_s, "ms")

    with scratch() as folder:
        text, smollm = read_corpus(corpus), hub.tokenizer_path(SMOLLM)
        chats = write_chats(folder / "chats.jsonl", text, CHATS)
        isolated(
            prepare, folder, write_chats(folder / "few.jsonl", text, 100), smollm
        )  # Compiles the kernels.
        ours_s = isolated(prepare, folder, chats, smollm)
        peer_s = min(isolated(prepare_with_trl, folder, chats, smollm, n) for n in (None, os.cpu_count()))
        yield Row(f"Preparing {CHATS:,} chats, against `SFTTrainer`", ours_s, peer_s, "s")
        yield Row("Warm start on those chats", isolated(prepare, folder, chats, smollm), None, "s")


def pack_both():
    import datasets
    import pyarrow as pa
    from trl import pack_dataset

    datasets.disable_progress_bars()
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(5.3, 1, 200_000).astype(np.int64).clip(1, 2048)
    tokens = rng.integers(50_000, size=lengths.sum(), dtype=np.int32)
    column = pa.ListArray.from_arrays(np.cumsum([0, *lengths]), tokens)
    dataset = datasets.Dataset(pa.table({"input_ids": column}))

    def measure(count_rows):
        rows = count_rows()
        seconds = statistics.median(timed(count_rows) for _ in range(3))
        return len(tokens) / seconds / 1e6, len(tokens) / (rows * 2048)

    ours = measure(lambda: pack_sequences(tokens, lengths, 2048).plan.rows)
    return ours, measure(lambda: len(pack_dataset(dataset, 2048)))


def decoder_steps(corpus):
    provider, decoder = ByteWords(corpus=corpus, batch_size=16, block_size=128), ByteDecoder(2, 96, 4)
    batch, optimizer = provider.batch("train", 0), torch.optim.AdamW(decoder.parameters())
    latents = torch.randn(16, 128, 96, requires_grad=True)

    def step(packed):
        packing = WordPacking.for_batch(batch, provider.own_meta) if packed else None
        optimizer.zero_grad()
        decoder.losses(batch["words"], batch["lengths"], latents, packing).sum().backward()
        optimizer.step()

    return [statistics.median(timed(step, packed) for _ in range(7)) for packed in (True, False)]


def write_chats(path, text, count):
    """Write chats of one to three turns each way, cut from `text`."""
    rng = np.random.default_rng(0)

    def turn(role, longest):
        start = rng.integers(len(text) - longest)
        return {"role": role, "content": text[start : start + rng.integers(20, longest)]}

    with path.open("w") as file:
        for _ in range(count):
            pairs = [(turn("user", 250), turn("assistant", 700)) for _ in range(rng.integers(1, 4))]
            print(json.dumps({"messages": [message for pair in pairs for message in pair]}), file=file)
    time.sleep(2)  # The hash of a newer file is not kept.
    return path


def prepare(folder, chats, tokenizer):
    """From the file to the first batch, beyond imports."""
    from transformers import AutoTokenizer, GPT2Tokenizer  # noqa: F401

    os.environ["BATCHSPOOL_CACHE"] = str(folder / "cache")
    return timed(lambda: ChatSFT(corpus=chats, tokenizer=tokenizer, block_size=2048).batch("train", 0))


def prepare_with_trl(folder, chats, tokenizer, processes):
    """From the file to a trainer with assistant-only loss and packing, beyond imports."""
    import datasets
    import transformers
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=49152))
    options = {
        "assistant_only_loss": True,
        "packing": True,
        "max_length": 2048,
        "dataset_num_proc": processes,
    }
    arguments = SFTConfig(str(folder / "trl"), use_cpu=True, bf16=False, report_to="none", **options)
    started = time.perf_counter()
    cache = str(folder / f"datasets-{processes}")
    dataset = datasets.load_dataset("json", data_files=str(chats), split="train", cache_dir=cache)
    loaded = transformers.AutoTokenizer.from_pretrained(tokenizer)
    SFTTrainer(model, arguments, train_dataset=dataset, processing_class=loaded)
    return time.perf_counter() - started
