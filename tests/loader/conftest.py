import psutil
import pytest
from support import gone

from batchspool import SpoolLoader


@pytest.fixture
def loader(cleanup):
    return lambda *arguments, **options: cleanup.enter_context(SpoolLoader(*arguments, **options))


@pytest.fixture
def started():
    """Return the live processes that the test has started."""
    before = {child.pid for child in psutil.Process().children(recursive=True)}
    return lambda: [
        p for p in psutil.Process().children(recursive=True) if p.pid not in before and not gone(p)
    ]
