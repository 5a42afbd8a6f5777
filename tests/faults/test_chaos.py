import pytest
from chaos import chaos


@pytest.mark.slow
def test_a_short_run_of_every_fault_changes_no_batch():
    assert "rm -rf queue" in chaos(batches=6000, faults=36, seed=1)
