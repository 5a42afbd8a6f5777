"""Each interface, with `char_diffusion` at 16 x 1024, against the masking DataLoader in its place."""

import itertools
import statistics
import subprocess
import sys
from contextlib import contextmanager

from batchspool.consumer import DatasetConsumer
from batchspool.producers import load_config, load_provider

from .harness import Row, scratch, served, speed, timed
from .peers import compare, transformers_batches, transformers_masking

TOKENS = 16 * 1024


def run(corpus):
    config = load_config("char_diffusion", [f"corpus={corpus}"])
    for name, loader in [("Hugging Face `Trainer`", trainer), ("Lightning", lightning)]:
        yield compare(name, config, transformers_masking, ours=loader, rounds=3, seconds=0.4)
    bare = speed(collator_alone, TOKENS, config, steps=0).tokens_per_s
    for name, loader, tokens in [("build_file", file_alone, 100 * TOKENS), ("batch", batch_alone, TOKENS)]:
        ours = speed(loader, tokens, config, steps=0).tokens_per_s
        yield Row(f"`provider.{name}` with no queue, against the collator with no loader", ours, bare)

    turns = [(start_ours(corpus), start_peer(), start_bare()) for _ in range(5)]
    ours_s, peer_s, bare_s = map(statistics.median, zip(*turns, strict=True))
    yield Row("From starting both programs to the first batch", ours_s, peer_s, "s", bare_s)
    with served(config) as queue:
        for arguments in (["status", f"--queue={queue}"], ["--help"]):
            command = [sys.executable, "-m", "batchspool", *arguments]
            times = [timed(subprocess.run, command, check=True, capture_output=True) for _ in range(5)]
            yield Row(f"`batchspool {arguments[0]}`", max(times), None, "s")


@contextmanager
def trainer(config):
    with served(config) as queue, DatasetConsumer(queue) as data:
        from transformers import BertConfig, BertForMaskedLM, TrainingArguments

        from batchspool.consumer.hugging_face import QueueTrainer

        model = BertForMaskedLM(BertConfig(vocab_size=99, hidden_size=12, num_hidden_layers=0))
        arguments = TrainingArguments(str(queue.parent), max_steps=1, use_cpu=True)
        yield iter(QueueTrainer(model, arguments, data=data).get_train_dataloader()).__next__


@contextmanager
def lightning(config):
    with served(config) as queue:
        from lightning.pytorch.utilities import CombinedLoader

        from batchspool.consumer.lightning import QueueDataModule

        module = QueueDataModule(queue)
        module.setup("fit")
        yield iter(CombinedLoader(module.train_dataloader(), "max_size_cycle")).__next__
        module.teardown("fit")


@contextmanager
def collator_alone(config):
    yield transformers_batches(config)


@contextmanager
def file_alone(config):
    provider = load_provider(config)
    yield (provider.build_file("train", index) for index in itertools.count()).__next__


@contextmanager
def batch_alone(config):
    provider = load_provider(config)
    yield (provider.batch("train", index) for index in itertools.count()).__next__


def seconds_to_first_line(code):
    with subprocess.Popen([sys.executable, "-uc", code], stdout=subprocess.PIPE) as program:
        seconds = timed(program.stdout.readline)
    assert program.returncode == 0
    return seconds


def start_ours(corpus):
    with scratch() as queue:
        arguments = ["produce", "char_diffusion", f"--queue={queue}", f"--set=corpus={corpus}"]
        with subprocess.Popen(
            [sys.executable, "-m", "batchspool", *arguments], stderr=subprocess.DEVNULL
        ) as producer:
            try:
                take = f"DatasetConsumer({str(queue)!r}).get_batch()"
                return seconds_to_first_line(f"from batchspool.consumer import *; print(len({take}))")
            finally:
                producer.terminate()


def start_bare():
    """No collator, and so no transformers: this is how long it takes to import torch."""
    options = "num_workers=1, multiprocessing_context='fork'"
    loader = f"torch.utils.data.DataLoader(torch.ones(99, 1024), 16, {options})"
    return seconds_to_first_line(f"import torch; print(len(next(iter({loader}))))")


def start_peer():
    return seconds_to_first_line("""
import torch
from tokenizers import Tokenizer, models
from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast
tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(66)}, "0"))
tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, mask_token="65")
collator = DataCollatorForLanguageModeling(tokenizer)
rows = list(torch.randint(65, (1000, 1024)))
options = dict(num_workers=1, collate_fn=collator, multiprocessing_context="fork")
print(len(next(iter(torch.utils.data.DataLoader(rows, 16, **options)))))
""")
