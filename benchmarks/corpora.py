"""Preparing corpora, and starting on prepared ones."""

import json
import os
import threading
import time
from pathlib import Path

import psutil

from batchspool.producers import CausalLM, FillInTheMiddle
from batchspool.producers.sources import hub
from batchspool.producers.sources.files import list_files

from .harness import Row, isolated, scratch, timed

GPT2 = "openai-community/gpt2"


def run(corpus):
    text, gpt2 = list_files([corpus]).files[0].read_text(), hub.tokenizer_path(GPT2)
    with scratch() as folder:
        cache = folder / "cache"
        small, large = (write_documents(folder / f"{mb}.jsonl", text, mb) for mb in (200, 2000))
        isolated(prepare, cache, write_documents(folder / "1.jsonl", text, 1))  # Compiles the kernels.
        (small_s, _), (large_s, peak_mb) = isolated(prepare, cache, small), isolated(prepare, cache, large)
        yield Row(
            "Preparing 2 GB of JSON Lines as characters, against 200 MB",
            2000 / large_s,
            200 / small_s,
            "MB/s",
        )
        yield Row("Private memory for those 2 GB", peak_mb, None, "MB", 1000, True)
        yield Row("Warm start on those 2 GB", isolated(prepare, cache, large)[0], None, "s", 1, True)
        large.unlink()

        medium = write_documents(folder / "67.jsonl", text, 70)
        isolated(seek_far, cache, medium)
        rows, seek_s = isolated(seek_far, cache, medium)
        name = f"`fim_single_gap`, {rows / 1e6:.0f} million rows an epoch: start, and build batch 10^12"
        yield Row(name, seek_s, None, "s", 1, True)
        ours_s, bare_s = (
            isolated(prepare, cache, small, str(gpt2))[0],
            isolated(tokenize_bare, small, gpt2),
        )
        yield Row(
            "200 MB with GPT-2, against bare `encode_batch_fast`", 200 / ours_s, 200 / bare_s, "MB/s", 0.9
        )


def write_documents(path, text, megabytes):
    """Write distinct documents of 200 to 4,000 characters."""
    with path.open("w") as file:
        number = size = 0
        while size < megabytes * 1e6:
            start = number * 7919 % (len(text) - 4000)
            document = f"{number} {text[start : start + 200 + number * 613 % 3800]}"
            size += file.write(json.dumps({"text": document}) + "\n")
            number += 1
    time.sleep(2)  # The hash of a newer file is not kept.
    return path


def prepare(cache, corpus, tokenizer="chars"):
    """Return the seconds to the first batch, beyond imports, and the most memory that no file backs."""
    from transformers import AutoTokenizer, GPT2Tokenizer  # noqa: F401

    os.environ["BATCHSPOOL_CACHE"] = str(cache)
    process, peaks = psutil.Process(), [0]

    def watch():
        while not time.sleep(0.02):
            memory = process.memory_info()
            peaks.append(memory.rss - memory.shared)

    threading.Thread(target=watch, daemon=True).start()
    return timed(lambda: CausalLM(corpus=corpus, tokenizer=tokenizer).batch("train", 0)), max(peaks) / 1e6


def seek_far(cache, corpus):
    os.environ["BATCHSPOOL_CACHE"] = str(cache)
    started = time.perf_counter()
    provider = FillInTheMiddle(corpus=corpus, block_size=512)
    provider.batch("train", 10**12)
    return provider.rows_in_epoch("train", 0), time.perf_counter() - started


def tokenize_bare(corpus, folder):
    """Only the calls themselves: the texts are in memory, and the ids are never taken out."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
    batches = [texts[start : start + 1000] for start in range(0, len(texts), 1000)]
    return sum(timed(tokenizer.encode_batch_fast, batch, add_special_tokens=False) for batch in batches)
