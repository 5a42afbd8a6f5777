"""A teacher in the producer, against the same one inside the trainer with dense KL."""

import os
import resource
import signal
import statistics
import time
from contextlib import contextmanager

import torch
from torch.nn import functional as F

from batchspool.common.config import Config
from batchspool.common.format.files import FileFormat
from batchspool.common.protocol.directory import FileId
from batchspool.consumer import DatasetConsumer, distillation_loss
from batchspool.producers import load_config, load_provider
from batchspool.producers.serving.preflight import run_preflight

from .harness import FORK, Row, isolated, scratch, served, timed
from .tokenizing import GPT2

STEPS = 6
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
STUDENTS = {"16M": (4, 256), "38M": (6, 512)}


def stream(corpus, **teacher):
    values = {"provider": "causal_lm", "corpus": corpus, "tokenizer": GPT2, "val_fraction": 0}
    values |= {"batch_size": 4, "block_size": 256, "batches_per_file": 1, "max_backlog_files": STEPS + 1}
    return Config("bench", values | {"teacher": {"model": GPT2, **teacher}})


def run(corpus):
    with served(stream(corpus)) as queue, DatasetConsumer(queue) as held:
        held.get_batch()  # It then stands still, so each student finds its files there.
        while not any(queue.glob(f"train/{STEPS:010}-*.pt")):
            time.sleep(0.2)
        for producer in FORK.active_children():  # So that it does not build ahead on the students' cores.
            os.kill(producer.pid, signal.SIGSTOP)
        for size, shape in STUDENTS.items():
            ours_mb, peer_mb = (isolated(peak_mb, queue, shape, inside) for inside in (False, True))
            ours_s, peer_s = isolated(step_s, queue, shape)
            name = f"A student of {size} parameters and GPT-2, on the {DEVICE}"
            yield Row(f"{name}: peak memory", ours_mb, peer_mb, "MB", 2, True)
            yield Row(f"{name}: step", 1e3 * ours_s, 1e3 * peer_s, "ms", 2, True)
    for keep in ("top_k", "samples", "log_probs"):
        rates = isolated(producing, stream(corpus, keep=keep))
        yield Row(f"Producing `{keep}`, against GPT-2's bare forward pass", *rates, "tokens/s", 0.9)
    rates = isolated(producing, load_config("chat_dpo"))
    yield Row("Producing `chat_dpo`, against SmolLM2's bare forward pass", *rates, "tokens/s", 0.9)


def peak_mb(queue, shape, has_teacher):
    """Return the process's peak megabytes over two steps, or else the GPU's."""
    with training(queue, shape, has_teacher) as step:
        step()
        step()
    own_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (own_bytes if DEVICE == "cpu" else torch.cuda.max_memory_allocated()) / 1e6


def step_s(queue, shape):
    """Return the median step's seconds without a teacher in the trainer and with one. They take turns."""
    with training(queue, shape, False) as ours, training(queue, shape, True) as peer:
        pairs = [(timed(ours), timed(peer)) for _ in range(STEPS)]
    return list(map(statistics.median, zip(*pairs[1:], strict=True)))


@contextmanager
def training(queue, shape, has_teacher):
    """Yield a function that takes one step."""
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

    student = GPT2LMHeadModel(GPT2Config(n_layer=shape[0], n_embd=shape[1], n_head=4)).to(DEVICE)
    teacher = has_teacher and AutoModelForCausalLM.from_pretrained(GPT2).to(DEVICE)
    optimizer = torch.optim.AdamW(student.parameters(), fused=True)

    def loss_of(batch):
        if not teacher:
            return distillation_loss(student(batch["x"], use_cache=False).logits, batch)
        with torch.no_grad():  # Soft-label cross-entropy has KL's gradient, in fewer passes than `kl_div`.
            wanted = teacher(batch["x"], use_cache=False).logits.softmax(-1).flatten(0, 1)
        return F.cross_entropy(student(batch["x"], use_cache=False).logits.flatten(0, 1), wanted)

    def step():
        (loss := loss_of(data.get_batch())).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    with DatasetConsumer(queue, device=DEVICE) as data:
        data.seek("train", 1)
        yield step


@torch.inference_mode()
def producing(config):
    """Return the tokens a second of building and writing files, and of the model alone on their rows."""
    from transformers import AutoModelForCausalLM

    provider = load_provider(config)
    meta, times = run_preflight(provider).meta, []
    dtype = "float32" if DEVICE == "cpu" else "auto"
    bare = AutoModelForCausalLM.from_pretrained(config.stream["teacher"]["model"], dtype=dtype).to(DEVICE)
    inputs = next(name for name, role in meta.field_roles.items() if role == "inputs")
    with scratch() as folder:
        for number in range(1, 7):
            started, contents = time.perf_counter(), provider.build_file("train", number)
            with (folder / "file").open("wb") as file:
                FileFormat.of(meta).write(file, FileId("train", number, ""), contents, {})
            between = time.perf_counter()
            for rows in contents[inputs].long().split(meta.batch_size):
                bare(rows.to(DEVICE), use_cache=False).logits[0, 0, 0].item()
            times.append((between - started, time.perf_counter() - between))
    return [contents[inputs].numel() / statistics.median(own) for own in zip(*times, strict=True)]
