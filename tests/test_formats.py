"""What users have stored with format 1 opens whole, and names the same batches, in every later release."""

import json
import pickle
import shutil

import pytest
import torch
from support import TESTS, expected, metrics, take

from batchspool.common.stream import digest
from batchspool.consumer import Stream
from batchspool.producers import load_config, load_provider, stream_of

STORED = TESTS / "format_1"
PINS = json.loads((STORED / "streams.json").read_text())


def pin_of(config):
    provider = load_provider(config)
    batches = [provider.batch(split, index) for split in ("train", "val") for index in (0, 7, 10**9)]
    values = [{name: tensor.tolist() for name, tensor in batch.items()} for batch in batches]
    return {"fingerprint": stream_of(config).fingerprint, "batches": digest(values)}


@pytest.mark.parametrize("name", PINS)
def test_config_names_the_same_stream_with_the_same_batches(name):
    assert pin_of(load_config(STORED / f"{name}.toml")) == PINS[name]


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
