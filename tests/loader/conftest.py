import pytest

from batchspool import SpoolLoader


@pytest.fixture
def loader(cleanup):
    return lambda *arguments, **options: cleanup.enter_context(SpoolLoader(*arguments, **options))
