import json
import re
import sys
from datetime import timedelta

import lightning
import pytest
import torch
import transformers
from support import ROOT, TESTS, config, ranks, rows_of, take
from torch.testing._internal.distributed.fake_pg import FakeStore

from batchspool.consumer import DatasetConsumer, call_model
from batchspool.consumer.hugging_face import QueueTrainer
from batchspool.consumer.lightning import QueueDataModule
from batchspool.producers import ConfigError, load_config, load_provider


@pytest.mark.parametrize(
    ("name", "accumulated"), [("pytorch", 1), ("accelerate", 2), ("hugging_face", 2), ("lightning", 2)]
)
def test_example_goes_on_from_its_checkpoint_on_one_and_two_processes(
    producer, command, tmp_path, name, accumulated
):
    source = config("causal_lm")
    producer(source)
    provider, position = load_provider(source), 0
    for steps, count in [(2, 1), (4, 2), (6, 2), (8, 1)]:
        arguments = (
            sys.executable,
            TESTS / "recorded.py",
            ROOT / f"examples/train_{name}.py",
            steps,
            count,
        )
        for started in [
            command(*arguments, env=env | {"CUDA_VISIBLE_DEVICES": ""}) for env in ranks(count)
        ]:
            started.succeeds()
        stop = position + 2 * accumulated * count
        for rank in range(count):
            log = tmp_path / f"rank{rank}.jsonl"
            wanted = [provider.batch("train", n)["x"].tolist() for n in range(position + rank, stop, count)]
            assert list(map(json.loads, log.read_text().splitlines())) == wanted
            log.unlink()
        position = stop


def queue_trainer(model, data, tmp_path):
    arguments = transformers.TrainingArguments(str(tmp_path), max_steps=1, use_cpu=True)
    return QueueTrainer(model, arguments, data=data, eval_batches=1)


def test_trainer_gives_the_model_inputs_that_mean_what_the_stream_means(
    producer, consumer, tmp_path, chat_model
):
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_model)
    chats = config("chat_sft", corpus="example_chats", tokenizer=chat_model, block_size=256)
    for name, source in {"chats": chats, "text": config("causal_lm")}.items():
        producer(source, tmp_path / name)
        batch = load_provider(source).batch("val", 0)
        with torch.no_grad():
            if name == "chats":
                wanted = call_model(model, batch).loss
            else:
                logits = model(batch["x"]).logits.transpose(1, 2)
                wanted = torch.nn.functional.cross_entropy(logits, batch["y"])
        found = queue_trainer(model, consumer(tmp_path / name), tmp_path).evaluate()["eval_loss"]
        assert found == pytest.approx(float(wanted), abs=1e-5)
    with pytest.raises(ConfigError, match="1 data-parallel ranks"):
        queue_trainer(model, consumer(world_size=2), tmp_path)


def test_producers_corrupt_text_with_the_guesses_of_the_newest_checkpoint(producer, command, tmp_path):
    source = load_config(ROOT / "examples/own_guesses.toml")
    producer(source)
    output = command(sys.executable, ROOT / "examples/own_guesses.py", 60, 30).succeeds()
    before, after = map(int, re.findall(r"(\d+)% of", output))
    assert before > 70 > 50 > after
    provider = load_provider(source)
    plain, *steered = (
        rows_of(provider, controls=controls)
        for controls in [{}, *({"checkpoint": str(path)} for path in tmp_path.glob("out/*/*.pt"))]
    )
    assert not torch.equal(steered[0]["x"], steered[1]["x"])
    assert torch.equal(steered[0]["y"], plain["y"])


QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}


class Recording(lightning.LightningModule):
    def __init__(self, seen):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), seen

    def training_step(self, batch):
        self.seen.append(int(batch["index"][0]))
        return self.weight**2

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_lightning_checkpoint_taken_after_validating_keeps_the_position(producer, queue, tmp_path):
    producer(config())
    seen = []
    first, data = lightning.Trainer(max_steps=3, **QUIET), QueueDataModule(queue, eval_batches=1)
    first.fit(Recording(seen), data)
    first.validate(first.lightning_module, data)
    first.save_checkpoint(tmp_path / "a.ckpt")
    lightning.Trainer(max_steps=5, **QUIET).fit(
        Recording(seen), QueueDataModule(queue), ckpt_path=tmp_path / "a.ckpt"
    )
    assert seen == [0, 1, 2, 3, 4]


def test_lightnings_progress_bar_can_show_the_time_left_in_an_endless_epoch(producer, queue, cleanup):
    producer(config())
    (module := QueueDataModule(queue)).setup("fit")
    cleanup.callback(module.teardown, "fit")
    assert timedelta(hours=len(module.train_dataloader())).days > 10**8  # Even at an hour a step.


def test_consumer_given_straight_to_lightning_resumes_with_the_next_batch(producer, consumer, tmp_path):
    producer(config())
    seen = []
    first = lightning.Trainer(max_steps=3, limit_val_batches=0, **QUIET)
    first.fit(Recording(seen), consumer())
    first.save_checkpoint(tmp_path / "a.ckpt")
    second = lightning.Trainer(max_steps=5, limit_val_batches=0, **QUIET)
    second.fit(Recording(seen), data := consumer(), ckpt_path=tmp_path / "a.ckpt")
    assert seen == [0, 1, 2, 3, 4]
    assert data
    with pytest.raises(TypeError, match="endless"):
        len(data)


@pytest.mark.parametrize("options", [{}, {"world_size": 2}])
@pytest.mark.parametrize("taken", [0, 1])
def test_consumer_made_before_the_ranks_started_refuses_to_give_them_all_the_same_batches(
    producer, consumer, cleanup, taken, options
):
    producer(config())
    data = consumer(**options)
    take(data, taken)
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    cleanup.callback(torch.distributed.destroy_process_group)
    with pytest.raises(ConfigError, match="created before torch.distributed started"):
        data.get_batch()


def test_consumer_made_in_each_of_a_dataloaders_workers_is_refused(queue, cleanup):
    class Wrapped(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(DatasetConsumer(queue, timeout_s=0))

    batches = iter(torch.utils.data.DataLoader(Wrapped(), num_workers=2, multiprocessing_context="fork"))
    cleanup.callback(batches._shutdown_workers)
    with pytest.raises(ConfigError, match="would all deliver the same batches"):
        next(batches)
