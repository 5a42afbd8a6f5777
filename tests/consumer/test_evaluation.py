"""Epochs, splits, and a validation loss that does not depend on how the rows are batched."""

import json
import sys

import lightning
import pytest
import torch
import transformers
from support import TESTS, TINY_MODEL, config, metrics, provider_for, ranks, rows_at

from batchspool.common.format.meta import Meta
from batchspool.consumer.hugging_face import QueueTrainer
from batchspool.consumer.lightning import QueueDataModule
from batchspool.producers import ConfigError, load_provider
from batchspool.trainer.settings import with_preset
from batchspool.trainer.tasks import build_task
from batchspool.trainer.train import validation_rows


@pytest.mark.parametrize("world_size", range(1, 6))
def test_full_pass_gives_each_row_once_in_equal_steps(producer, consumer, world_size):
    producer(config("Epochal", max_backlog_files=8))
    team = [consumer(rank=rank, world_size=world_size) for rank in range(world_size)]
    for size, rows in [
        *((3, rows) for rows in range(3 * world_size + 2)),
        (1, None),
        (4, None),
        (50, None),
    ]:
        for data in team:
            data.set_batch_size(size)
        real = []
        for batches in zip(*(data.full_pass("val", rows) for data in team), strict=True):
            assert len({len(batch["row"]) for batch in batches}) == 1
            for batch in batches:
                filler = batch["is_filler"]
                assert filler.sum() <= 1
                assert torch.equal((batch["y"] == -100).all(1), filler)
                real += batch["item" if rows is None else "row"][~filler].tolist()
        assert sorted(real) == list(range(23 if rows is None else rows))
    assert team[0].state_dict()["positions"] == {"train": 0, "val": 0}


def test_epoch_counts_the_rows_of_all_ranks_and_of_epochs_that_differ(producer, consumer):
    producer(source := config("fim", variant="variable"))
    data, sizes = (
        consumer(world_size=3),
        [load_provider(source).rows_in_epoch("train", n) for n in range(11)],
    )
    assert len(set(sizes)) > 1
    data.get_batch()
    assert data.epoch("train") == 6 / sizes[0]
    assert data.batches_until(11) == -(-sum(sizes) // 6) - 1
    data.seek("train", row=sum(sizes[:10]) + 5)
    assert (data.epoch(), data.batches_until(10)) == (10 + 5 / sizes[10], 0)


@pytest.mark.parametrize("source", [config(), config("mixture", sources=[{"provider": "causal_lm"}])])
def test_stream_with_no_epochs_says_so(producer, consumer, source):
    producer(source)
    data = consumer()
    assert data.epoch() is None
    for ask in (lambda: data.full_pass("val"), lambda: data.batches_until(1)):
        with pytest.raises(ConfigError, match="has no epochs"):
            ask()
    assert len(list(data.full_pass("val", rows=5))) == 3


def documents(path, words):
    path.write_text("".join(json.dumps({"text": f"{word} " * 5}) + "\n" for word in words))
    return path


@pytest.mark.parametrize("name", ["causal_lm", "char_diffusion", "fim", "byte_words", "mixture"])
@pytest.mark.parametrize("val_fraction", [0, 0.2])
def test_named_split_is_served_and_kept_out_of_train(
    producer, consumer, finished, tmp_path, name, val_fraction
):
    corpus = documents(tmp_path / "a.jsonl", [*(f"a{n}" for n in range(20)), "QQ"])
    settings = {"corpus": corpus, "val_fraction": val_fraction, "tokenizer": "bytes"}
    settings["splits"] = {"test": documents(tmp_path / "test.jsonl", ["QQ", "ZZ"])}
    if name == "mixture":
        settings = {
            "sources": [settings, {"corpus": corpus, "val_fraction": 0}],
            "each": {"provider": "causal_lm", "tokenizer": "bytes"},
        }
    served, data = producer(config(name, **settings)), consumer(batch_size=400)
    assert data.meta["split_names"] == ["train", *["val"] * bool(val_fraction), "test"]
    seen = {
        split: set(data.get_batch(split)["words" if name == "byte_words" else "y"].unique().tolist())
        for split in ("train", "test")
    }
    assert seen["train"] & set(b"aQZ") == set(b"a")
    assert seen["test"] & set(b"aQZ") == set(b"QZ")
    assert data.state_dict()["positions"]["test"] == 1
    with pytest.raises(ConfigError, match="The stream has train"):
        data.get_batch("dev" if val_fraction else "val")
    if name == "causal_lm":
        assert "\ntest " in finished("status")
        data.close()
        served.kill()
        finished("clean")
        assert not list((tmp_path / "queue").iterdir())


def test_chats_take_named_splits_too(tmp_path, chat_model):
    for name, words in {"a": "abcd", "test": "de"}.items():
        chats = [{"prompt": "Say it.", "completion": word} for word in words]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, chats)))
    files = {"corpus": tmp_path / "a.jsonl", "splits": {"test": tmp_path / "test.jsonl"}}
    provider = provider_for(
        "chat_sft", tokenizer=chat_model, block_size=128, packing="none", val_fraction=0, **files
    )
    assert provider.own_meta["rows_per_epoch"] == {"train": 3, "test": 2}
    train, test = (
        {str(row) for row in rows_at(provider, 0, 12, split)["labels"][1]} for split in provider.split_names
    )
    assert (len(train), len(test), train & test) == (3, 2, set())


@pytest.mark.parametrize("splits", [{"val": "a"}, {"../up": "a"}, {"Test": "a"}])
def test_bad_name_for_a_split_is_refused(splits):
    with pytest.raises(ConfigError, match="splits: "):
        provider_for("causal_lm", splits=splits)


def test_reference_trainer_needs_no_val(finished, tmp_path):
    finished(
        "run",
        "causal_lm",
        "--set=val_fraction=0",
        "--set=block_size=8",
        "--set=train.max_steps=1",
        *TINY_MODEL,
        "--out=run",
    )
    assert [("loss" in record, "val_loss" in record) for record in metrics(tmp_path / "run")] == [
        (True, False)
    ]


@pytest.mark.parametrize("name", ["causal_lm", "char_diffusion", "fim", "byte_words", "chat_sft"])
@pytest.mark.slow
def test_reference_trainers_loss_is_the_same_at_any_batch_size_and_world_size(
    producer, consumer, chat_model, name
):
    chats = {"corpus": "example_chats", "tokenizer": chat_model, "block_size": 256, "val_fraction": 0.3}
    producer(config(name, max_backlog_files=8, **chats if name == "chat_sft" else {}))
    meta, losses = consumer().meta, []
    settings = with_preset({"eval_rows": 21, "layers": 1}, meta["training_type"], on_cuda=False)
    task, rows = build_task(meta, settings).eval(), validation_rows(Meta.of(meta), settings)
    for size, count in [(1, 1), (4, 1), (2, 3), (5, 4), (1, 8)]:
        team = [consumer(rank=rank, world_size=count, batch_size=size) for rank in range(count)]
        with torch.no_grad():
            sums = [
                task.measure(task.prepare(batch)) for data in team for batch in data.full_pass("val", rows)
            ]
        losses.append(task.summarize(sums))
    assert losses[1:] == [pytest.approx(losses[0], abs=1e-5)] * 4


@pytest.mark.parametrize("framework", ["hugging_face", "lightning"])
def test_adapters_report_the_token_weighted_loss_of_one_pass(
    producer, command, tmp_path, chat_model, framework
):
    chats = {"corpus": "example_chats", "tokenizer": chat_model, "block_size": 256, "packing": "none"}
    sources = (config("chat_sft", **chats, val_fraction=share) for share in (0.25, 0.3, 0.35, 0.4))
    # Three ranks must not divide the rows evenly.
    source = next(own for own in sources if load_provider(own).own_meta["rows_per_epoch"]["val"] % 3)
    producer(source)
    provider = load_provider(source)
    rows = rows_at(provider, 0, provider.own_meta["rows_per_epoch"]["val"], "val")
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_model)
    wanted = model(**{name: torch.tensor(values) for name, (_, values) in rows.items()}).loss.item()
    for count in (1, 3):
        arguments = (sys.executable, TESTS / "evaluated.py", framework, chat_model, count)
        for started in [
            command(*arguments, env=env | {"CUDA_VISIBLE_DEVICES": ""}) for env in ranks(count)
        ]:
            started.succeeds()
        assert json.loads((tmp_path / "losses.json").read_text()) == [pytest.approx(wanted, abs=1e-5)] * 3


class Recording(lightning.LightningModule):
    """A model for either framework, which notes the rows that it is trained on."""

    def __init__(self, seen):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), seen

    def forward(self, row, labels):
        self.seen += row.tolist() * self.training
        return {"loss": self.weight**2}

    def training_step(self, batch):
        self.seen += [(self.current_epoch, row) for row in batch["row"].tolist()]
        return self.weight**2

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0  # As a schedule would ask.
        return torch.optim.SGD(self.parameters())


def as_inputs(batch):
    return {"row": batch["row"], "labels": batch["y"]}


def test_hugging_face_trainer_counts_saves_and_evaluates_by_true_epochs(producer, consumer, tmp_path):
    producer(config("Epochal"))
    seen = []

    def train(epochs, size, checkpoint):
        by_epoch = {"save_strategy": "epoch", "eval_strategy": "epoch", "gradient_accumulation_steps": 2}
        arguments = transformers.TrainingArguments(
            str(tmp_path / "run"), num_train_epochs=epochs, use_cpu=True, **by_epoch
        )
        trainer = QueueTrainer(
            Recording(seen),
            arguments,
            data=consumer(batch_size=size),
            inputs=as_inputs,
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        assert (
            trainer.state.train_batch_size == len(next(iter(trainer.get_train_dataloader()))["row"]) == size
        )
        return [
            (log["step"], round(23 * log["epoch"]))
            for log in trainer.state.log_history
            if "eval_loss" in log
        ]

    assert train(2, 2, None) == [(6, 24), (12, 48)]
    assert train(4, 5, True) == [(6, 24), (12, 48), (15, 78), (17, 98)]
    train(4, 5, True)
    assert seen == list(range(98))
    assert {path.name for path in (tmp_path / "run").iterdir()} == {
        f"checkpoint-{n}" for n in (6, 12, 15, 17)
    }


def test_hugging_face_trainer_keeps_to_its_epochs_with_shared_arguments_and_a_warm_up(
    producer, consumer, tmp_path
):
    producer(config("Epochal"))
    arguments = transformers.TrainingArguments(str(tmp_path), num_train_epochs=2, use_cpu=True)
    for first, later, rows in [(4, 4, 48), (1, 10, 51), (10, 3, 46)]:
        data, seen = consumer(batch_size=first), []

        class Resize(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, data=data, later=later, **kwargs):
                data.set_batch_size(later)

        QueueTrainer(Recording(seen), arguments, data=data, inputs=as_inputs, callbacks=[Resize]).train()
        assert seen == list(range(rows))


QUIET = {"accelerator": "cpu", "logger": False, "limit_val_batches": 0}


class StopAt(lightning.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *arguments):
        trainer.should_stop |= trainer.global_step == self.step


@pytest.mark.parametrize(("stop_at", "by_step"), [(3, True), (6, True), (8, True), (12, True), (12, False)])
def test_lightnings_epochs_are_the_streams_across_a_resume_at_another_size(
    producer, queue, tmp_path, stop_at, by_step
):
    producer(config("Epochal"))
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path, "a", every_n_train_steps=stop_at if by_step else None
    )
    first = lightning.Trainer(max_epochs=4, callbacks=[saving, StopAt(stop_at)], **QUIET)
    first.fit(Recording(seen := []), QueueDataModule(queue, batch_size=4))
    second = lightning.Trainer(max_epochs=4, enable_checkpointing=False, **QUIET)
    second.fit(Recording(seen), QueueDataModule(queue, batch_size=3), ckpt_path=tmp_path / "a.ckpt")
    assert [row for _, row in seen] == list(range(len(seen)))
    assert 92 <= len(seen) < 95
    assert all(epoch == row // 23 or (epoch + 1 == row // 23 and row % 23 < 3) for epoch, row in seen)


@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_lightning_counts_whole_epochs_after_a_run_that_counted_steps(
    producer, queue, tmp_path, from_checkpoint
):
    producer(config("Epochal"))
    data, options = QueueDataModule(queue, batch_size=1), QUIET | {"enable_checkpointing": False}
    saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "a", every_n_train_steps=50)
    lightning.Trainer(max_steps=50, max_epochs=1, callbacks=[saving], **QUIET).fit(
        Recording(seen := []), data
    )
    checkpoint = tmp_path / "a.ckpt" if from_checkpoint else None
    lightning.Trainer(max_epochs=3, **options).fit(Recording(seen), data, ckpt_path=checkpoint)
    assert seen == [(max(row // 23 - 2, 0), row) for row in range(5 * 23)]


def test_lightning_never_gets_a_batch_of_only_a_filler_if_each_rank_has_a_row(producer, queue, cleanup):
    producer(config("Epochal"))
    rows = []
    for rank in range(5):
        (module := QueueDataModule(queue, rank=rank, world_size=5, batch_size=2)).setup("validate")
        cleanup.callback(module.teardown, "validate")
        batches = list(loader := module.val_dataloader())
        assert [len(batch["row"]) for batch in batches] == [2, 3]
        assert len(loader) == 2
        rows += [row for batch in batches for row in batch["row"][~batch["is_filler"]].tolist()]
    assert sorted(rows) == list(range(23))


def test_fillers_reach_neither_the_loss_nor_the_metrics_whatever_the_labels(
    producer, command, tmp_path, chat_model
):
    producer(config("Epochal", count=7))
    arguments = (sys.executable, TESTS / "evaluated.py", "regression", chat_model, 3)
    for started in [command(*arguments, env=env | {"CUDA_VISIBLE_DEVICES": ""}) for env in ranks(3)]:
        started.succeeds()
    assert json.loads((tmp_path / "losses.json").read_text()) == [[pytest.approx(3), list(range(7))]] * 3
