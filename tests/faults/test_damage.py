"""Whatever happens to the files in a queue, the batches are those of an undisturbed run."""

import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from support import config, expected, file_of, indexes, provider_for, take, until

from batchspool.common.format import records
from batchspool.common.format.files import FileFormat
from batchspool.common.protocol.directory import FileId
from batchspool.consumer import DamagedFileError, QueueTimeoutError
from batchspool.producers import stream_of
from batchspool.producers.serving.preflight import run_preflight

STREAM = config()


def test_no_flipped_bit_and_no_truncation_goes_unnoticed_and_changes_a_batch(tmp_path):
    trial = run_preflight(provider_for("Numbered"))
    layout, file = FileFormat.of(trial.meta), FileId("train", 0, "0" * 12)
    with (tmp_path / "sound").open("wb") as target:
        layout.write(target, file, trial.firsts["train"], {})
    sound = (tmp_path / "sound").read_bytes()
    wanted = [tensor.flatten().tolist() for tensor in trial.firsts["train"].values()]
    flips = (
        sound[:i] + bytes([sound[i] ^ 1 << bit]) + sound[i + 1 :]
        for i in range(len(sound))
        for bit in range(8)
    )
    refused = 0
    with (tmp_path / "file").open("wb", buffering=0) as opened:
        for variant in [*flips, *(sound[:i] for i in reversed(range(len(sound))))]:
            os.pwrite(opened.fileno(), variant, 0)
            opened.truncate(len(variant))
            try:
                read = layout.read(opened.name, file, range(8))
            except DamagedFileError:
                refused += 1
            else:
                assert [tensor.flatten().tolist() for tensor in read] == wanted
    assert refused > len(sound) + 8 * sum(map(len, wanted))


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def flip_a_token(path, queue):
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path)["tensors"]["x"].numpy().tobytes())] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped bit": flip_a_token,
    "truncated": lambda path, queue: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path, queue: path.write_bytes(b""),
    "another index": lambda path, queue: shutil.copy(file_of(queue, 2), path),
    "another split": lambda path, queue: shutil.copy(file_of(queue, 1, "val"), path),
    "another stream": lambda path, queue: shutil.copy(file_of(queue.with_name("other"), 1), path),
    "pickled class": lambda path, queue: torch.save({"tensors": Payload(queue.with_name("ran"))}, path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_file_is_built_again(producer, consumer, queue, damage):
    producer(STREAM)
    producer(config(seed=1), queue.with_name("other"))
    DAMAGE[damage](file_of(queue, 1), queue)
    data = consumer()
    assert take(data, 16) == expected(STREAM, range(16))
    assert data.stats()["damaged_files"] == 1
    assert not queue.with_name("ran").exists()


def test_file_that_stays_damaged_raises_after_three_tries_and_loses_nothing(producer, consumer, queue):
    producer(STREAM)
    path = file_of(queue, 1)
    data = consumer()
    copy = path.read_bytes()

    def unlink_leaves_rubbish(name, unlink=os.unlink):
        path.write_bytes(copy[:100]) if name == str(path) else unlink(name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "unlink", unlink_leaves_rubbish)
        path.write_bytes(b"")
        assert take(data, 4) == expected(STREAM, range(4))
        with pytest.raises(DamagedFileError, match="3 times"):
            data.get_batch("train")
    assert take(data, 8) == expected(STREAM, range(4, 12))


@pytest.mark.parametrize("sealed", [False, True])
def test_meta_that_names_a_class_is_refused_without_running_it(producer, consumer, queue, sealed):
    queue.mkdir()
    meta = {"format_version": 1, "payload": Payload(queue.with_name("ran"))}
    (queue / "meta.pkl").write_bytes(records.encode(meta) if sealed else pickle.dumps(meta))
    data = consumer(stream=stream_of(STREAM), timeout_s=0.3)
    with pytest.raises(QueueTimeoutError):
        data.get_batch("train")
    producer(STREAM).serving()
    assert take(data, 5) == expected(STREAM, range(5))
    assert not queue.with_name("ran").exists()


def test_damaged_meta_is_never_believed_and_is_put_back(producer, consumer, queue):
    producer(STREAM).serving()
    sound = (queue / "meta.pkl").read_bytes()
    wrong_size = sound.replace(b"vocab_size\x94Kd", b"vocab_size\x94Ke")
    assert pickle.loads(wrong_size)["vocab_size"] == 101
    for damaged in (wrong_size, sound[:50], b""):
        (queue / "meta.pkl").write_bytes(damaged)
        assert consumer().meta["vocab_size"] == 100
    assert not list(queue.glob("*.kept"))


def overwrite_all(folder):
    for path in folder.iterdir():
        with suppress(FileNotFoundError), path.open("r+b") as file:
            file.write(b"rubbish")


def garble_names(folder):
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            path.rename(path.with_name(path.name.replace(".train.", ".trian.")))


VANDALISM = {
    "rm -rf queue": lambda queue: shutil.rmtree(queue, ignore_errors=True),
    "rm -rf train": lambda queue: shutil.rmtree(queue / "train", ignore_errors=True),
    "files by hand": lambda queue: [path.unlink(missing_ok=True) for path in queue.glob("*/*.pt")],
    "cursor contents": lambda queue: overwrite_all(queue / ".cursors"),
    "cursor names": lambda queue: garble_names(queue / ".cursors"),
    "member contents": lambda queue: [overwrite_all(queue / name) for name in (".members", ".trainers")],
}


@pytest.mark.parametrize("vandalism", VANDALISM)
def test_run_survives(producer, consumer, queue, vandalism):
    first, data, batches = producer(STREAM), consumer(), []
    data.steer({"offset": 3})
    for _ in range(3):
        batches += take(data, 21)
        VANDALISM[vandalism](queue)
    first.kill()
    producer(STREAM)  # Unlike the first, it has not seen the entries while they were sound.
    assert batches + take(data, 40) == expected(STREAM, range(103), controls={"offset": 3})
    assert consumer().meta["vocab_size"] == 100


def test_users_files_and_the_targets_of_links_are_never_deleted(producer, consumer, queue, tmp_path):
    old = producer(config(seed=9))
    until(lambda: indexes(queue) == [0, 1, 2])
    old.kill()
    folders = [queue, *(path for path in queue.iterdir() if path.is_dir())]
    mine = [
        folder / name for folder in folders for name in ("notes.txt", "7.pt", "a.draft", "model.ckpt.pt")
    ]
    mine.append(target := tmp_path / "precious.pt")
    for path in mine:
        path.write_text("mine")
    (queue / "train" / f"{5:010d}-{'a' * 12}.pt").symlink_to(target)
    (queue / "train/link").symlink_to(tmp_path)
    producer(STREAM)
    file_of(queue, 1, "val")
    assert take(consumer(), 30) == expected(STREAM, range(30))
    assert [path.read_text() for path in mine] == ["mine"] * len(mine)
    assert (queue / "train/link").is_symlink()


def test_new_trainer_is_not_stuck_on_a_producers_entry_that_was_damaged_later(producer, consumer, queue):
    producer(STREAM).serving()
    take(consumer(), 9)  # The producer has read its own entry by now.

    def damage():
        with suppress(FileNotFoundError), next((queue / ".members").iterdir()).open("r+b") as entry:
            return entry.write(b"x")

    until(damage)
    with ThreadPoolExecutor() as pool:
        data = consumer()
        try:
            assert pool.submit(take, data, 1).result(30) == expected(STREAM, [0])
        finally:
            shutil.rmtree(queue / ".members", ignore_errors=True)  # That would end such a wait.
