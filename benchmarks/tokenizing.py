"""JSON Lines to a ready cache, on all cores. Times leave out imports, and include loading the tokenizer."""

import json
import os
import shutil
import statistics
import time
from pathlib import Path

import numpy as np

from batchspool.common.kernels import word
from batchspool.producers import CausalLM
from batchspool.producers.sources import hub, sharing

from .harness import Row, isolated, scratch, timed
from .real_text import documents, megabytes_in, write_shards

GPT2 = "openai-community/gpt2"
OTHERS = {
    "SmolLM2 (BPE)": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "BERT (WordPiece)": "google-bert/bert-base-uncased",
    "T5 (Unigram)": "google-t5/t5-small",
}
CORES = len(os.sched_getaffinity(0))


def run(corpus):
    texts, gpt2 = documents(), hub.tokenizer_path(GPT2)
    with scratch() as folder:
        large, small = (
            write_shards(folder / "large", texts, 21),
            write_shards(folder / "small", texts[::4], 6),
        )
        cache, size = folder / "cache", megabytes_in(large)
        isolated(prepare, cache, small, gpt2)  # Compiles the kernels.

        def cold(source, tokenizer, **options):
            shutil.rmtree(cache)
            return isolated(prepare, cache, source, tokenizer, **options)

        ours_s = statistics.median(cold(large, gpt2) for _ in range(3))
        name = f"`prepare`, {size:.0f} MB with GPT-2, against"
        bare_s = isolated(bare, large, gpt2)
        yield Row(f"{name} bare `encode_batch_fast`", size / ours_s, size / bare_s, "MB/s")
        for label, peer in {"`datasets.map`": with_datasets, "datatrove": with_datatrove}.items():
            trials = {n: isolated(peer, small, gpt2, folder / "peer", n) for n in (1, CORES)}
            peer_s = isolated(peer, large, gpt2, folder / "peer", min(trials, key=trials.get))
            yield Row(f"{name} {label}", size / ours_s, size / peer_s, "MB/s")
        own_s = statistics.median(cold(large, gpt2, workers=0) for _ in range(3))
        yield Row("The same by one producer, against bare", size / own_s, size / bare_s, "MB/s")

        one = write_shards(folder / "one", texts, 1)
        yield Row("The same as one file, against 21", size / cold(one, gpt2), size / ours_s, "MB/s")
        yield adding("GPT-2", large, gpt2, cache)

        size = megabytes_in(small)
        for label, name in OTHERS.items():
            path = hub.tokenizer_path(name)
            pairs = [(cold(small, path), isolated(bare, small, path)) for _ in range(2)]
            ours_s, bare_s = map(statistics.median, zip(*pairs, strict=True))
            yield Row(
                f"`prepare`, {size:.0f} MB with {label}, against bare", size / ours_s, size / bare_s, "MB/s"
            )
        medium = write_shards(folder / "medium", texts[::2], 21)
        yield adding("SmolLM2", medium, hub.tokenizer_path(OTHERS["SmolLM2 (BPE)"]), cache)


def adding(label, folder, tokenizer, cache):
    shutil.rmtree(cache)
    twenty, size = sorted(folder.iterdir())[:20], megabytes_in(folder) / 21
    cold_s, added_s = (isolated(prepare, cache, own, tokenizer) for own in (twenty, folder))
    name = f"Adding one shard of {size:.0f} MB to twenty, {label}"
    return Row(name, 100 * added_s / cold_s, None, "% of the cold time")


def prepare(cache, corpus, tokenizer, workers=CORES):
    """What the command does, up to a first batch. With no `workers`, what a producer does by itself."""
    import gigatoken  # noqa: F401
    from transformers import AutoTokenizer, BertTokenizer, GPT2Tokenizer, T5Tokenizer  # noqa: F401

    word(np.uint64(0), 0)  # numba imports most of itself on its first call.
    os.environ["BATCHSPOOL_CACHE"] = str(cache)
    started = time.perf_counter()
    with sharing.working_with(sharing.Processes(workers) if workers else sharing.Crew()):
        CausalLM(corpus=corpus, tokenizer=str(tokenizer)).batch("train", 0)
    return time.perf_counter() - started


def bare(corpus, folder):
    """Only the calls themselves: the texts are in memory, and the ids are never taken out."""
    tokenizer = hub.load_tokenizer(folder).backend_tokenizer
    lines = (line for file in sorted(corpus.iterdir()) for line in file.read_bytes().splitlines())
    texts = [json.loads(line)["text"] for line in lines]
    batches = [texts[start : start + 1000] for start in range(0, len(texts), 1000)]
    return sum(timed(tokenizer.encode_batch_fast, batch, add_special_tokens=False) for batch in batches)


def with_datasets(corpus, folder, out, processes):
    """With the fastest call, no attention mask, and ids as uint16 arrays, which Arrow need not copy."""
    import datasets
    from tokenizers import Tokenizer

    def encode(texts):
        rows = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return {"input_ids": [np.array(row.ids, np.uint16) for row in rows]}

    shutil.rmtree(out, ignore_errors=True)
    datasets.disable_progress_bars()
    os.environ["TOKENIZERS_PARALLELISM"] = str(processes == 1).lower()
    started, files = time.perf_counter(), list(map(str, sorted(corpus.iterdir())))
    tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    data = datasets.Dataset.from_json(
        files, cache_dir=str(out), num_proc=processes if processes > 1 else None
    )
    options = {"input_columns": "text", "remove_columns": data.column_names, "batched": True}
    data.map(encode, **options, num_proc=processes if processes > 1 else None)
    return time.perf_counter() - started


def with_datatrove(corpus, folder, out, processes):
    """With its shuffling off."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    shutil.rmtree(out, ignore_errors=True)
    os.environ["TOKENIZERS_PARALLELISM"] = str(processes == 1).lower()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # It logs every file.
    options = {"eos_token": "<|endoftext|>", "shuffle_documents": False, "batch_size": 1000}
    writer = DocumentTokenizer(str(out), str(Path(folder, "tokenizer.json")), **options)
    pipeline = [JsonlReader(str(corpus)), writer]
    executor = LocalPipelineExecutor(pipeline, processes, processes, str(out / "logs"), start_method="fork")
    return timed(executor.run)
