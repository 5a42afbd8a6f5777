"""`provider = "dataset"` and `spool`."""

import os

import pytest
from support import TESTS, config, expected, take, until
from user_data import Numbers, frozen, read

from batchspool import spool
from batchspool.common.config import Config
from batchspool.consumer import StreamMismatchError
from batchspool.producers import ConfigError, DataProviderBase, ProviderError


def dataset_config(**settings):
    return Config("test", {"provider": "dataset", "dataset": f"{TESTS / 'user_data.py'}:make", **settings})


def test_dataset_provider_serves_the_same_stream_to_loaders_and_consumers(
    cli, loader, consumer, queue, tmp_path, started
):
    (tmp_path / "my_data.py").write_text((TESTS / "user_data.py").read_text())
    text = 'provider = "dataset"\ndataset = "my_data.py:make"\nbatch_size = 5\nshuffle = true\nseed = 3'
    (tmp_path / "mine.toml").write_text(text)
    cli("produce", "mine.toml", "--workers=2").says("Producing")
    alone = loader(Numbers(), 5, shuffle=True, seed=3)
    wanted, data = read(alone, 2), consumer()
    assert [frozen(data.get_batch()) for _ in wanted] == wanted
    assert data.epoch() == 2
    validation = read(loader(Numbers(7), 5, seed=3))
    before = started()
    train, val = (loader(Numbers(n), 5, shuffle=n > 7, seed=3, queue=queue, num_workers=0) for n in (23, 7))
    assert read(val) == validation
    train.load_state_dict(alone.state_dict())
    assert read(train) == read(alone)
    assert started() == before
    with pytest.raises(StreamMismatchError, match="examples is 24 in this loader but 23"):
        read(loader(Numbers(24), 5, shuffle=True, seed=3, queue=queue))
    shown = cli("inspect", "mine.toml", "--batch=4").succeeds()
    assert "batch['draws']: (3, 3) float32" in shown
    assert "batches of 5, " in cli("status").succeeds()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": f"{TESTS / 'user_data.py'}:mak"}, "no function called 'mak'. Did you mean 'make'"),
        ({"dataset": "make"}, "file.py:function"),
        ({"shufle": True}, "Did you mean 'shuffle'"),
    ],
)
def test_spool_refuses_bad_settings_before_it_starts_anything(started, settings, message):
    with pytest.raises(ConfigError, match=message):
        spool(dataset_config(), **settings)
    assert not started()


def test_spool_gives_a_consumer_with_its_own_producers(started, monkeypatch, caplog):
    monkeypatch.setattr("batchspool.consumer.waiting.QUIET_S", 0)
    source = config("causal_lm", block_size=32)
    with spool(config("causal_lm"), workers=2, block_size=32, expect={"block_size": 32}) as data:
        assert take(data, 30) == expected(source, range(30))
        until(lambda: len(started()) == 3)
    assert (started(), os.path.exists(data.queue)) == ([], False)
    assert "own workers are starting" in caplog.text


def test_spool_raises_its_producers_error():
    class Broken(DataProviderBase):
        def setup(self):
            raise RuntimeError("no such model")

    with spool(Broken) as data, pytest.raises(ProviderError, match="no such model"):
        data.get_batch()
