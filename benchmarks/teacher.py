"""A teacher in the producer, against the same one inside the trainer with dense KL.

On the CPU the teacher is GPT-2. On a GPU it has GPT-2 XL's shape and random weights, and all is bfloat16.
"""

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

ON_GPU = bool(torch.cuda.device_count())
DEVICE, STEPS, ROWS, WIDTH = ("cuda", 16, 8, 1024) if ON_GPU else ("cpu", 6, 4, 256)
STUDENTS = {"38M": (6, 512), "124M": (12, 768)} if ON_GPU else {"16M": (4, 256), "38M": (6, 512)}


def stream(corpus, model, **teacher):
    values = {"provider": "causal_lm", "corpus": corpus, "tokenizer": GPT2, "val_fraction": 0}
    values |= {"batch_size": ROWS, "block_size": WIDTH, "max_backlog_files": STEPS + 1}
    return Config("bench", values | {"batches_per_file": 1, "teacher": {"model": model, **teacher}})


def gpt2_of(layers, width):
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device(DEVICE):
        return GPT2LMHeadModel(GPT2Config(n_layer=layers, n_embd=width, n_head=width // 64))


def save_large_teacher(folder):
    gpt2_of(48, 1600).bfloat16().save_pretrained(folder)
    return str(folder)


def run(corpus):
    with scratch() as folder:
        model = isolated(save_large_teacher, folder) if ON_GPU else GPT2
        yield from students(corpus, model)
        for keep in ("top_k", "samples", "log_probs"):
            rates = isolated(producing, stream(corpus, model, keep=keep))
            yield Row(f"Producing `{keep}`, against the bare forward pass", *rates, "tokens/s")
    if not ON_GPU:
        rates = isolated(producing, load_config("chat_dpo"))
        yield Row("Producing `chat_dpo`, against SmolLM2's bare forward pass", *rates, "tokens/s")


def students(corpus, model):
    with served(stream(corpus, model)) as queue, DatasetConsumer(queue) as held:
        held.get_batch()  # It then stands still, so each student finds its files there.
        while not any(queue.glob(f"train/{STEPS:010}-*.pt")):
            time.sleep(0.2)
        for producer in FORK.active_children():  # So that it does not build ahead on the students' cores.
            os.kill(producer.pid, signal.SIGSTOP)
        for size, shape in STUDENTS.items():
            ours_mb, peer_mb = (isolated(peak_mb, queue, shape, inside) for inside in (None, model))
            ours_s, peer_s = isolated(step_s, queue, shape, model)
            name = f"A student of {size} parameters"
            yield Row(f"{name}: peak memory", ours_mb, peer_mb, "MB")
            yield Row(f"{name}: step", 1e3 * ours_s, 1e3 * peer_s, "ms")


def peak_mb(queue, shape, model):
    """Return the process's peak megabytes over two steps, or else the GPU's."""
    with training(queue, shape, model) as step:
        step()
        step()
    own_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (torch.cuda.max_memory_allocated() if ON_GPU else own_bytes) / 1e6


def step_s(queue, shape, model):
    """Return the median step's seconds without a teacher in the trainer and with one. They take turns."""
    with training(queue, shape, None) as ours, training(queue, shape, model) as peer:
        pairs = [(timed(ours), timed(peer)) for _ in range(STEPS)]
    return list(map(statistics.median, zip(*pairs[1:], strict=True)))


@contextmanager
def training(queue, shape, model):
    """Yield a function that takes one step, with the teacher `model` in this process if one is named."""
    student, teacher = gpt2_of(*shape), model and loaded(model)
    optimizer = torch.optim.AdamW(student.parameters(), fused=True)

    def logits_of(batch):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
            return student(batch["x"], use_cache=False).logits

    def loss_of(batch):
        if not teacher:
            return distillation_loss(logits_of(batch), batch)
        with torch.no_grad():  # Soft-label cross-entropy has KL's gradient, in fewer passes than `kl_div`.
            wanted = teacher(batch["x"], use_cache=False).logits.softmax(-1, torch.float32).flatten(0, 1)
        return F.cross_entropy(logits_of(batch).flatten(0, 1).float(), wanted)

    def step():
        (loss := loss_of(data.get_batch())).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    with DatasetConsumer(queue, device=DEVICE) as data:
        data.seek("train", 1)
        yield step


def loaded(model):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype="auto" if ON_GPU else "float32").to(DEVICE)


@torch.inference_mode()
def producing(config):
    """Return the tokens a second of building and writing files, and of the model alone on their rows."""
    provider = load_provider(config)
    meta, times = run_preflight(provider).meta, []
    bare = loaded(config.stream["teacher"]["model"])
    inputs = next(name for name, role in meta.field_roles.items() if role == "inputs")
    with scratch() as folder:
        for number in range(1, STEPS + 1):
            started, contents = time.perf_counter(), provider.build_file("train", number)
            with (folder / "file").open("wb") as file:
                FileFormat.of(meta).write(file, FileId("train", number, ""), contents, {})
            between = time.perf_counter()
            for rows in contents[inputs].long().split(meta.batch_size):
                bare(rows.to(DEVICE), use_cache=False).logits[0, 0, 0].item()
            times.append((between - started, time.perf_counter() - between))
    return [contents[inputs].numel() / statistics.median(own) for own in zip(*times, strict=True)]
