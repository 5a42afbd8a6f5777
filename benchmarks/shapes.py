"""Every provider through the queue, at many shapes, against its one-worker DataLoader equivalent."""

import numpy as np

from batchspool.producers import load_config

from .examples_peer import per_example
from .harness import queued, scratch, speed
from .peers import transformers_masking

QUICK = {"seconds": 0.4, "steps": 100}
SHAPES = [(1, 16), (4, 100), (64, 129), (8, 1000), (32, 2047), (256, 4096)]
FILE_TOKENS = 1_600_000


def shaped(name, rows, width, *overrides, per_file=None):
    """Files have the size that the manual advises, up to 1,000 batches."""
    per_file = per_file or min(max(FILE_TOKENS // (rows * width), 1), 1000)
    return load_config(
        name, [f"batch_size={rows}", f"block_size={width}", f"batches_per_file={per_file}", *overrides]
    )


def masking(label, rows, width, *overrides, per_file=None, targets=(30, 12)):
    configs = [
        shaped(name, rows, width, *overrides, per_file=per_file)
        for name in ("char_diffusion", "char_diffusion_complex")
    ]
    peer = speed(transformers_masking, rows * width, configs[0], **QUICK)
    for config, target in zip(configs, targets, strict=False):
        ours = speed(queued, rows * width, config, **QUICK)
        yield ours.against(peer, f"`{config.name}`, {label}", target if rows * width >= 8000 else 2)


def run(corpus):
    text = f"corpus={corpus}"
    for rows, width in SHAPES:
        yield from masking(f"{rows} x {width}", rows, width, text)
    for per_file in (1, 10, 1000):
        yield from masking(f"16 x 1024, {per_file} a file", 16, 1024, text, per_file=per_file, targets=[2])
    yield from masking("1 x 16, 1 a file", 1, 16, text, per_file=1, targets=[2])
    with scratch() as folder:
        for size in (50_000, 150_000):
            np.save(ids := folder / f"{size}.npy", np.random.default_rng(0).integers(size, size=10**7))
            yield from masking(f"16 x 1024, {size:,} ids", 16, 1024, f"corpus={ids}", f"vocab_size={size}")
    others = {
        name: [text]
        for name in ("causal_lm", "fim_single_gap", "fim_multi_gap", "fim_variable", "byte_words")
    }
    others |= {"chat_sft": [], "mixture": [f"sources.0.{text}", "sources.1.corpus=python_docs"]}
    for name, overrides in others.items():
        for rows, width in [(2, 100), (16, 1024), (256, 4096)]:
            target = 20 if name.startswith(("causal", "fim")) and width == 1024 else 2
            config = shaped(name, rows, width, *overrides)
            if name == "byte_words":  # Its rows count words, of 32 bytes each.
                width //= 8
                config = shaped(name, rows, width, *overrides, per_file=config.stream["batches_per_file"])
            ours, peer = (speed(loader, rows * width, config, **QUICK) for loader in (queued, per_example))
            yield ours.against(peer, f"`{name}`, {rows} x {width}", target)
