import sys

import pytest
from support import TESTS, can

# Ray looks up public and cloud-metadata addresses, so it gets a network with nothing but loopback.
# The process namespace takes every daemon with it when the scenario ends.
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]
ISOLATED += ['ip link set lo up && mount -t tmpfs none /dev/shm && "$@"', "sh"]


def test_producers_on_a_two_node_cluster(command):
    pytest.importorskip("ray")
    if not can(*ISOLATED, "true"):
        pytest.skip("needs `unshare`, `ip` and the right to make namespaces")
    assert "survived" in command(*ISOLATED, sys.executable, TESTS / "ray_scenario.py").succeeds(400)
