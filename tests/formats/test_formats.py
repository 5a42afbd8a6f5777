"""What users have stored opens whole, and names the same batches, in every later release."""

import json
import pickle
import shutil
from pathlib import Path

import misread
import pytest
import torch
from corpora import write
from support import TESTS, TINY_MODEL, expected, metrics, take

from batchspool.cli.inspection.report import inspect_file
from batchspool.common.config import Config
from batchspool.common.format.migrations import migrate_state
from batchspool.common.format.stream import digest
from batchspool.consumer import Stream, StreamMismatchError
from batchspool.producers import load_config, load_provider, stream_of
from batchspool.producers.serving.preflight import run_preflight

STORED = TESTS / "format_1"
PINS = json.loads((STORED / "streams.json").read_text())
LATER = TESTS / "format_2"
MENDED = json.loads((LATER / "mended_batches.json").read_text())
"""Format 1 cut the long lines of `lines`, and trained `mixture` on its validation text."""


def pin_of(config):
    provider = load_provider(config)
    batches = [provider.batch(split, index) for split in ("train", "val") for index in (0, 7, 10**9)]
    values = [{name: tensor.tolist() for name, tensor in batch.items()} for batch in batches]
    sizes = provider.config.model_dump(
        include={"batch_size", "batches_per_file"}
    )  # Format 1 always had them.
    return {"fingerprint": digest(stream_of(config).settings | sizes), "batches": digest(values)}


@pytest.mark.parametrize("name", PINS)
def test_config_names_the_same_stream_with_the_same_batches(name):
    assert pin_of(load_config(STORED / f"{name}.toml")) == PINS[name] | MENDED.get(name, {})


@pytest.mark.parametrize("name", PINS)
def test_state_of_version_2_finds_the_same_first_files(name):
    pinned = json.loads((LATER / "first_files.json").read_text())
    assert (
        run_preflight(load_provider(load_config(STORED / f"{name}.toml"))).meta.first_files == pinned[name]
    )


@pytest.mark.parametrize("folder", [STORED, LATER])
def test_state_of_each_version_resumes(producer, consumer, folder):
    producer(source := load_config(STORED / "masking.toml")).serving()
    data = consumer()
    data.load_state_dict(json.loads((folder / "state.json").read_text()))
    assert take(data, 2) == expected(source, [2, 3])


def test_state_of_a_stream_that_trained_on_its_card_loads_at_its_position(producer, consumer, tmp_path):
    texts = {"a.txt": "one two three " * 300 + "\n", "b.txt": "four five six " * 300 + "\n"}
    folder = write(tmp_path / "data", texts | {"README.md": "---\nlicense: mit\n---\n# Card\n"})
    settings = {"corpus": str(folder), "tokenizer": "bytes", "block_size": 16, "val_fraction": 0}
    producer(source := Config("card", {"provider": "causal_lm", **settings})).serving()
    (data := consumer()).load_state_dict(json.loads((LATER / "card_state.json").read_text()))
    assert take(data, 2) == expected(source, [1, 2])


@pytest.mark.parametrize("name", misread.CASES)
def test_state_of_a_stream_that_format_1_misread_loads_at_its_position(producer, consumer, tmp_path, name):
    state = json.loads((STORED / "misread_states.json").read_text())[name]
    source = misread.config_of(name, tmp_path / "data", mended=True)
    assert stream_of(source).settings != state["stream"]
    producer(source).serving()
    data = consumer()
    for other in (
        migrate_state(state) | {"format_version": 2},
        state | {"stream": state["stream"] | {"seed": 1}},
    ):
        with pytest.raises(StreamMismatchError):
            data.load_state_dict(other)
    for key in {"corpus", "0.corpus"} & state["stream"].keys() if name != "circle" else ():
        with pytest.raises(StreamMismatchError, match="corpus is"):
            data.load_state_dict(state | {"stream": state["stream"] | {key: "content of another"}})
    data.load_state_dict(state)
    assert take(data, 2) == expected(source, [5, 6])


def test_state_of_format_1_is_still_refused_on_other_data(producer, consumer):
    producer(load_config(STORED / "masking.toml", ["corpus=python_docs"])).serving()
    with pytest.raises(StreamMismatchError, match="corpus is"):
        consumer().load_state_dict(json.loads((STORED / "state.json").read_text()))


def test_queue_and_state_open_with_no_producer(consumer, queue):
    shutil.copytree(STORED / "queue", queue)
    (file,) = queue.glob("train/*.pt")
    assert torch.load(file)["metadata"]["format_version"] == 1
    data = consumer(stream=Stream(pickle.loads((queue / "meta.pkl").read_bytes())["stream"]), timeout_s=0)
    data.load_state_dict(json.loads((STORED / "state.json").read_text()))
    assert take(data, 2) == expected(load_config(STORED / "masking.toml"), [2, 3])


def test_checkpoint_resumes_and_samples(finished, tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copy(STORED / "checkpoint.pt", tmp_path / "run")
    output = finished("run", STORED / "masking.toml", "--out=run", "--set=train.max_steps=3")
    assert "Resuming after step 2" in output
    assert "Sample:" in output
    assert [record["step"] for record in metrics(tmp_path / "run")] == [3]
    assert torch.load(tmp_path / "run/checkpoint.pt")["data"]["positions"]["train"] == 3


@pytest.mark.parametrize("sizes", [[], ["batch_size=3", "batches_per_file=7"]])
def test_causal_state_of_format_1_resumes_at_its_row_under_any_sizes(producer, consumer, sizes):
    producer(load_config(STORED / "causal.toml", sizes)).serving()
    data = consumer(batch_size=2)
    data.load_state_dict(json.loads((STORED / "causal_state.json").read_text()))
    assert take(data, 2) == expected(load_config(STORED / "causal.toml"), [3, 4])


def test_new_producer_takes_over_a_queue_of_format_1(producer, consumer, queue):
    shutil.copytree(STORED / "queue", queue)
    (queue / ".cursors").mkdir()
    (old := queue / f".cursors/{0:020x}.0.train.2.1.{2**62}.d429e7e21769").touch()
    (file,) = queue.glob("train/*.pt")
    assert inspect_file(file, None, 1).facts["checksums"] == "sound"
    producer(source := load_config(STORED / "masking.toml")).serving()
    assert take(consumer(), 2) == expected(source, [0, 1])
    assert not old.exists()


def test_meta_and_checkpoint_of_version_2_open(consumer, finished, queue, tmp_path):
    shutil.copytree(STORED / "queue", queue)
    shutil.copy(LATER / "meta.pkl", queue)
    with consumer(
        stream=Stream(pickle.loads((queue / "meta.pkl").read_bytes())["stream"]), timeout_s=0
    ) as data:
        assert take(data, 2) == expected(load_config(STORED / "masking.toml"), [0, 1])
    (tmp_path / "run").mkdir()
    shutil.copy(LATER / "checkpoint.pt", tmp_path / "run")
    finished("run", STORED / "masking.toml", "--out=run", "--set=train.max_steps=3")
    assert torch.load(tmp_path / "run/checkpoint.pt")["data"]["positions"]["train"] == 4


def test_run_that_format_1_named_by_its_sizes_is_found(finished, tmp_path):
    options = [STORED / "causal.toml", *TINY_MODEL]
    finished(
        "run", *options, "--set=train.max_steps=1", f"--out=out/causal-{PINS['causal']['fingerprint'][:8]}"
    )
    assert "Resuming after step 1" in finished("run", *options, "--set=train.max_steps=2")
    assert "Resuming after step 2" in finished(
        "run", *options, "--set=train.max_steps=3", "--set=batch_size=5"
    )
    # A run of another size that has a directory of its own keeps it.
    (link,) = filter(Path.is_symlink, (tmp_path / "out").iterdir())
    settings = stream_of(load_config(STORED / "causal.toml")).settings | {
        "batch_size": 7,
        "batches_per_file": 4,
    }
    finished(
        "run",
        *options,
        "--set=batch_size=7",
        "--set=train.max_steps=1",
        f"--out=out/causal-{digest(settings)[:8]}",
    )
    assert "Resuming after step 1" in finished(
        "run", *options, "--set=batch_size=7", "--set=train.max_steps=2"
    )
    assert metrics(link)[-1]["step"] == 3


RECIPES = {
    "packed": ("causal", "packing=best_fit"),
    "spans": ("causal", "provider=fim", "variant=span", "tokenizer=bytes", "block_size=40"),
    "epochs": ("masking", "order=epochs"),
    "words": (
        "causal",
        "provider=char_diffusion",
        "order=epochs",
        'unmasking_stages=[{type="whole_word"}]',
    ),
    "blocks": (
        "causal",
        "provider=char_diffusion",
        'unmasking_stages=[{type="block_diffusion",block_length=3,strata=2}]',
    ),
    "repacked": ("chats", "repack=true", "train_on=each"),
    "chat_diffusion": ("chats", "provider=chat_diffusion"),
}


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_keeps_its_stream_and_its_batches(name):
    base, *overrides = RECIPES[name]
    pinned = json.loads((LATER / "recipes.json").read_text())
    assert pin_of(load_config(STORED / f"{base}.toml", overrides)) == pinned[name]
