"""What devices ask of us, as far as that can be seen without one."""

import threading
from contextlib import nullcontext

import pytest
import torch
from support import config, expected, needs_cuda, plain, provider_for, take
from user_data import frozen

from batchspool.consumer.device import Device
from batchspool.producers import ConfigError
from batchspool.producers.serving.preflight import run_preflight
from batchspool.trainer.checkpoints import RunDir
from batchspool.trainer.ranks import choose_device
from batchspool.trainer.settings import check_settings
from batchspool.trainer.tasks import build_task
from batchspool.trainer.train import Training, has_bf16


def posing_as(kind, data):
    """Make a consumer take the path of another device, though the tensors stay on the CPU."""
    data._device._kind = kind
    return data


def test_only_the_trainers_thread_pins_memory(producer, consumer, monkeypatch, tmp_path):
    threads, empty = set(), torch.empty

    def watched(*shape, pin_memory=False, **options):
        threads.update([threading.current_thread()] * pin_memory)
        return empty(*shape, **options)

    monkeypatch.setattr(torch, "empty", watched)
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
    producer(source := config("Assorted"))
    assert take(posing_as("cuda", consumer()), 20) == expected(source, range(20))
    producer(config("Ragged"), other := tmp_path / "whole")
    batch = posing_as("cuda", consumer(other)).get_batch()
    assert frozen(batch) == frozen(provider_for("Ragged").batch("train", 0))
    assert threads == {threading.current_thread()}


@needs_cuda
def test_reading_ahead_does_not_break_the_capture_of_a_graph(producer, consumer):
    producer(config(sleep_s=0.05))
    data, graph = consumer(device="cuda"), torch.cuda.CUDAGraph()
    x = data.get_batch()["x"]
    with torch.cuda.graph(graph):
        doubled = x * 2
        threading.Event().wait(0.5)  # The next file arrives meanwhile.
    graph.replay()
    assert torch.equal(doubled, x * 2)


def test_mps_gets_float32_for_the_float64_that_it_lacks(producer, consumer):
    producer(config("Assorted"))
    wanted = provider_for("Assorted").batch("train", 0)
    assert wanted["weight"].dtype == torch.float64
    assert plain(posing_as("mps", consumer()).get_batch()) == plain(
        wanted | {"weight": wanted["weight"].float()}
    )
    assert Device("mps")._kind == "mps"


def test_default_device_changes_no_batch_on_either_side(producer, consumer):
    wanted = expected(source := config("OnAnotherDevice"), range(9))
    torch.set_default_device(None)
    producer(source)
    with torch.device("meta"):
        assert take(consumer(), 9) == wanted


def test_gpu_that_pytorch_cannot_use_is_an_error_and_not_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match='the driver is too old.*train.device = "cpu"'):
        choose_device("auto")
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize(("major", "native"), [(7, False), (8, True)])
def test_emulated_bfloat16_is_not_used(monkeypatch, major, native):
    monkeypatch.setattr(torch.version, "cuda", "12.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda device: type("Card", (), {"major": major})
    )
    monkeypatch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda device: True)
    assert torch.cuda.is_bf16_supported()
    assert has_bf16(torch.device("cuda")) == native


@pytest.mark.parametrize("name", ["char_diffusion", "causal_lm", "fim"])
def test_step_on_a_large_vocabulary_never_asks_the_device_for_a_value(name):
    provider = provider_for(name, tokenizer="chars", alphabet="".join(map(chr, range(0x4E00, 0x5400))))
    task, batch = (
        build_task(run_preflight(provider).meta.as_dict(), check_settings({})),
        provider.batch("train", 0),
    )
    prepared = task.prepare(batch)
    assert len(prepared["scored"]) == (batch["y"] != -100).sum()
    torch.testing.assert_close(
        task(prepared), task({key: value for key, value in prepared.items() if key != "scored"})
    )
    # A tensor on the meta device has no values, so anything that would wait for one raises.
    task.to("meta")({key: tensor.to("meta") for key, tensor in prepared.items()}).backward()


@needs_cuda
def test_step_on_cuda_waits_only_for_the_side_stream(producer, consumer, tmp_path):
    producer(config("char_diffusion", alphabet="".join(map(chr, range(0x4E00, 0x5400)))))
    data = consumer(device="cuda")
    task = build_task(data.meta, check_settings({})).cuda()
    training = Training(task, data, RunDir(tmp_path, writes=False))
    training.take_step()
    torch.cuda._sleep(4 * 10**9)
    training.next_batch()
    assert not torch.cuda.current_stream().query()
