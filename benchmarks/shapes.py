"""Every provider through the queue, at many shapes, against its DataLoader equivalents."""

import numpy as np

from batchspool.producers import load_config

from .examples_peer import per_example
from .harness import scratch
from .peers import compare, transformers_masking

SHAPES = [(1, 16), (4, 100), (48, 333), (32, 2047), (256, 4096)]
FILE_TOKENS = 1_600_000


def shaped(name, rows, width, *overrides, per_file=None):
    """Files have the size that the manual advises, up to 1,000 batches."""
    per_file = per_file or min(max(FILE_TOKENS // (rows * width), 1), 1000)
    return load_config(
        name, [f"batch_size={rows}", f"block_size={width}", f"batches_per_file={per_file}", *overrides]
    )


def row(name, rows, width, *overrides, per_file=None, remark=""):
    config = shaped(name, rows, width, *overrides, per_file=per_file)
    if name == "byte_words":  # Its rows count words, of 32 bytes each.
        config = shaped(
            name, rows, width := width // 8, *overrides, per_file=config.stream["batches_per_file"]
        )
    usual = transformers_masking if name.startswith("char") else per_example
    title = f"`{name}`, {rows} x {width}{remark}"
    return compare(title, config, usual, rows * width, seconds=0.4, steps=100)


def run(corpus):
    text = f"corpus={corpus}"
    for shape in SHAPES:
        yield row("char_diffusion", *shape, text)
    for count in (1, 10, 1000):
        yield row("char_diffusion", 16, 1024, text, per_file=count, remark=f", {count} a file")
    with scratch() as folder:
        np.save(ids := folder / "ids.npy", np.random.default_rng(0).integers(150_000, size=10**7))
        yield row("char_diffusion", 16, 1024, f"corpus={ids}", "vocab_size=150000", remark=", 150,000 ids")
    others = {name: [text] for name in ("char_mdlm", "causal_lm", "fim_single_gap", "byte_words")}
    others |= {"chat_sft": [], "mixture": [f"sources.0.{text}", "sources.1.corpus=python_docs"]}
    for name, overrides in others.items():
        for shape in [(2, 100), (16, 1024), (256, 4096)]:
            yield row(name, *shape, *overrides)
