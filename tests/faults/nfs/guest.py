"""Inside the virtual machine: export a folder, mount it as two clients, and use a queue across them."""

import gc
import logging
import multiprocessing
import os
import shutil
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

os.environ |= {"NUMBA_CACHE_DIR": "/mnt/numba", "BATCHSPOOL_CACHE": "/mnt/cache", "OMP_NUM_THREADS": "1"}
os.environ["TERM"] = "dumb"

from support import config, expected, take

from batchspool.cli.clean import clean_cache, clean_queue
from batchspool.common.filesystem import lock
from batchspool.common.protocol.directory import QueueDir
from batchspool.consumer import DatasetConsumer, QueueError
from batchspool.producers import produce
from batchspool.trainer.checkpoints import RunDir

FORK = multiprocessing.get_context("fork")
STREAM = config()
EXPORT = Path("/mnt/export")


def sh(script):
    subprocess.run(script, shell=True, check=True)


def start_server():
    sh(f"/bin/busybox ip link set lo up && mkdir {EXPORT} && mount -t tmpfs none {EXPORT}")
    sh("modprobe -a nfsd nfsv3 nfsv4 && mount -t nfsd none /proc/fs/nfsd")
    sh("cd /var/lib/nfs && mkdir sm sm.bak v4recovery && touch etab rmtab && mkdir /run/rpcbind && rpcbind")
    sh(f"exportfs -o rw,fsid=0,no_root_squash,no_subtree_check,insecure 127.0.0.1:{EXPORT}")
    sh("rpc.mountd && rpc.nfsd --grace-time 10 --lease-time 10 4")


@contextmanager
def clients(options):
    """Yield two mounts that share no cache, as those of two hosts would not."""
    mounts = [Path(f"/mnt/{options}-{number}") for number in range(2)]
    source = "/" if "vers=4" in options else EXPORT
    for mount in mounts:
        # -i leaves out mount.nfs, which would start services that the guest does not need.
        sh(f"mkdir {mount}")
        sh(f"mount -i -t nfs -o {options},addr=127.0.0.1,nosharecache 127.0.0.1:{source} {mount}")
    (EXPORT / options).mkdir()
    yield [mount / options for mount in mounts]


@contextmanager
def producing(source, queue):
    serving = FORK.Event()
    process = FORK.Process(target=produce, args=(source, queue), kwargs={"report": lambda _: serving.set()})
    process.start()
    try:
        assert serving.wait(300)
        yield process
    finally:
        process.kill()
        process.join()


def requests_a_second(mount, seconds=20):
    """Count what one mount asks of the server."""

    def count():
        mounts = Path("/proc/self/mountstats").read_text().split("device ")
        (own,) = (text for text in mounts if f" mounted on {mount} " in text)
        return sum(
            int(line.split()[1])
            for line in own.partition("per-op statistics")[2].splitlines()
            if ":" in line
        )

    before = count()
    time.sleep(seconds)
    return (count() - before) / seconds


def check_caches(one, other):
    (one / "listed").mkdir()
    os.listdir(other)
    assert os.listdir(other / "listed") == []
    (one / "listed/new").touch()
    assert os.listdir(other / "listed") == ["new"], "a listing was stale"
    assert not QueueDir(other / "late").exists()
    (one / "late").mkdir()
    was_stale = not (other / "late").exists()
    assert QueueDir(other / "late").exists(), "the root stayed missing"
    with (one / "file").open("wb") as file:
        locks = "work" if lock(file) else "fail"
    return f"listings are fresh, a missing root is {'' if was_stale else 'not '}remembered, locks {locks}"


def check_stream(one, other):
    with DatasetConsumer(other / "queue") as data:
        with producing(STREAM, one / "queue"), producing(STREAM, other / "queue"):
            batches = take(data, 100)
            shutil.rmtree(one / "queue", ignore_errors=True)
            batches += take(data, 100)
        with producing(STREAM, one / "queue"):
            assert batches + take(data, 50) == expected(STREAM, range(250))
            data.steer({"offset": 1})
            assert take(data, 9) == expected(STREAM, range(250, 259), controls={"offset": 1})
    with producing(config(seed=1), other / "queue"), DatasetConsumer(one / "queue") as data:
        assert take(data, 9) == expected(config(seed=1), range(9))
    assert clean_queue(QueueDir(other / "queue"))
    return "the stream is exact through kills, a deleted queue, steering and a change of stream"


def check_locks(one, other):
    os.environ["BATCHSPOOL_CACHE"] = str(one / "cache")
    source = config("causal_lm")
    with producing(source, one / "text"), DatasetConsumer(other / "text") as data:
        os.environ["BATCHSPOOL_CACHE"] = str(other / "cache")
        assert take(data, 9) == expected(source, range(9))
    with RunDir(other / "out", writes=True).locked():
        pass
    gc.collect()  # This process has the cache open until then.
    assert clean_cache()
    return "the cache and --out work"


def count_requests(one, other):
    place = {"rank": 0, "world_size": 512}
    slow = config(bad_file=3 * 512 // 4, fault="hang", max_backlog_files=1)
    with producing(STREAM, one / "idle"), DatasetConsumer(other / "idle", **place) as data:
        data.get_batch()
        time.sleep(5)
        producer, idle = requests_a_second(one.parent), requests_a_second(other.parent, 10)
    with producing(slow, one / "slow"), DatasetConsumer(other / "slow", **place) as data:
        take(data, 3)
        threading.Thread(target=wait_in_vain, args=[data], daemon=True).start()
        time.sleep(2)
        waiting = requests_a_second(other.parent, 10)
    return f"requests a second: idle producer {producer:.1f}, idle rank {idle:.1f}, waiting {waiting:.1f}"


def wait_in_vain(data):
    with suppress(QueueError):  # It is closed in the end.
        data.get_batch()


if __name__ == "__main__":
    logging.getLogger("batchspool").setLevel(logging.ERROR)
    start_server()
    expected(config("causal_lm"), [0])  # Compiles the kernels once, for every producer.
    for options in ("vers=4.2", "vers=3,nolock", "vers=3"):
        with clients(options) as mounts:
            for check in (check_caches, check_stream, check_locks, count_requests):
                print(f"{options}: {check(*mounts)}")
    print("All NFS checks passed.")
