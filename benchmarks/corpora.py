"""Large corpora: starting on them, the memory that they take, and producing from many shards."""

import os
import shutil
import statistics
import struct
import threading
import time
from contextlib import nullcontext, suppress

import numpy as np
import psutil

from batchspool.producers import CausalLM, FillInTheMiddle
from batchspool.producers.sources import hub, sharing
from batchspool.producers.sources.contents import SETTLED_S

from .harness import Row, isolated, rate, scratch
from .real_text import documents, megabytes_in, write_shards
from .tokenizing import CORES, GPT2


def run(corpus):
    texts, gpt2 = documents(), str(hub.tokenizer_path(GPT2))
    with scratch() as folder:
        cache = folder / "cache"
        one, many = write_shards(folder / "one", texts, 1), write_shards(folder / "many", texts, 1000)
        one_rate, many_rate, held_rate = isolated(producing, cache, gpt2, one, many)
        yield Row("`causal_lm` from 1,000 files, against one", many_rate, one_rate)
        yield Row("From one file, checking every block, against tokens in memory", one_rate, held_rate)
        isolated(seek_far, cache, one)
        rows, seek_s = isolated(seek_far, cache, one)
        name = f"`fim_single_gap`, {rows / 1e6:.0f} million rows an epoch: start, and build batch 10^12"
        yield Row(name, seek_s, None, "s")

        isolated(write_megatron, cache, gpt2, one, data := folder / "data", 20e9)
        shutil.rmtree(cache)
        cold_s, peak_mb = isolated(start, cache, gpt2, data)
        name = f"{megabytes_in(data) / 1e3:.0f} GB of Megatron files"
        yield Row(f"{name}: first start", cold_s, None, "s")
        yield Row(f"{name}: cache", 100 * megabytes_in(cache) / megabytes_in(data), None, "% of them")
        yield Row(f"{name}: warm start", isolated(start, cache, gpt2, data, 0)[0], None, "s")

        lines = [line for text in texts for line in text.splitlines() if 20 < len(line) < 80]
        for unit, most, files, each in [("shards", 100_000, None, 20), ("documents", 50_000_000, 50, None)]:
            times = []
            for count in (most // 10, most):
                shutil.rmtree(data)
                shutil.rmtree(cache)
                write_lines(data, lines, files or count, each or count // files)
                cold_s, peak_mb = isolated(start, cache, gpt2, data)
                times.append(1e6 * cold_s / count)
            name = f"{most:,} {unit}"
            yield Row(f"{name}: time for each, against a tenth as many", *times[::-1], "µs")
            yield Row(f"{name}: most private memory in a process", peak_mb, None, "MB")
            yield Row(f"{name}: warm start", isolated(start, cache, gpt2, data, 0)[0], None, "s")
            yield Row(f"{name}: cache", megabytes_in(cache), None, "MB")
            split_s = isolated(start, cache, gpt2, data, 0, val_fraction=0.01)[0]
            yield Row(f"{name}: start with another `val_fraction`", split_s, None, "s")


def write_lines(folder, lines, files, each):
    """Write distinct documents, each a number and one real line."""
    from msgspec.json import encode

    folder.mkdir()
    for file in range(files):
        numbers = range(file * each, (file + 1) * each)
        records = (encode({"text": f"{n} {lines[n % len(lines)]}"}) for n in numbers)
        (folder / f"{file:06}.jsonl").write_bytes(b"\n".join(records))
    time.sleep(SETTLED_S)


def write_megatron(cache, tokenizer, source, folder, total_bytes):
    """Write real tokens as documents of 1,000 on average, cut in other places in each file."""
    os.environ["BATCHSPOOL_CACHE"] = str(cache)
    tokens = CausalLM(corpus=source, tokenizer=tokenizer, val_fraction=0).tokens_of("train")
    folder.mkdir()
    for number in range(int(np.ceil(total_bytes / tokens.nbytes))):
        rng = np.random.default_rng(number)
        starts = np.unique(np.append(0, rng.integers(len(tokens), size=len(tokens) // 1000)))
        np.roll(tokens, number + 1).tofile(folder / f"{number:03}.bin")
        parts = [np.diff(starts, append=len(tokens)).astype("<i4"), 2 * starts, np.arange(len(starts) + 1)]
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(starts), len(starts) + 1)
        (folder / f"{number:03}.idx").write_bytes(header + b"".join(part.tobytes() for part in parts))
    time.sleep(SETTLED_S)


def start(cache, tokenizer, corpus, workers=CORES, **settings):
    """Return the seconds to a first batch, and the most memory that no file backs in any one process."""
    os.environ["BATCHSPOOL_CACHE"] = str(cache)
    process, peaks = psutil.Process(), [0]

    def watch():
        while not time.sleep(0.05):
            with suppress(psutil.Error):
                memories = [own.memory_info() for own in (process, *process.children())]
                peaks.append(max(memory.rss - memory.shared for memory in memories))

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    with sharing.working_with(sharing.Processes(workers)) if workers else nullcontext():
        CausalLM(corpus=corpus, tokenizer=tokenizer, **settings).batch("train", 0)
    return time.perf_counter() - started, max(peaks) / 1e6


def producing(cache, tokenizer, *corpora):
    """Return the millions of tokens a second that each builds, and the first with its tokens in memory."""
    from batchspool.producers import steps

    os.environ["BATCHSPOOL_CACHE"] = str(cache)
    providers = [CausalLM(corpus=own, tokenizer=tokenizer) for own in (*corpora, corpora[0])]
    text = providers[-1].text_of("train")
    providers[-1].corpus.splits["train"] = steps.Text(
        np.array(text.tokens), text.documents, text.vocabulary
    )
    numbers, tokens = iter(range(10**9)), providers[0].file_batches * 16 * 1024
    builds = [lambda own=own: own.build_file("train", next(numbers)) for own in providers]
    rates = [[rate(build, 0.5) for build in builds] for _ in range(9)]
    return [statistics.median(own) * tokens / 1e6 for own in zip(*rates, strict=True)]


def seek_far(cache, corpus):
    os.environ["BATCHSPOOL_CACHE"] = str(cache)
    started = time.perf_counter()
    provider = FillInTheMiddle(corpus=corpus, block_size=512)
    provider.batch("train", 10**12)
    return provider.rows_in_epoch("train", 0), time.perf_counter() - started
