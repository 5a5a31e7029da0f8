import logging

import pytest

from tests.contexts.plain import plain_cluster


@pytest.fixture
def plain():
    with plain_cluster() as client:
        yield client


@pytest.fixture(autouse=True)
def nothing_swallowed():
    """The scheduler only logs what a plugin raises."""
    records, handler = [], logging.Handler(logging.ERROR)
    handler.emit = records.append
    loggers = [logging.getLogger(name) for name in ("hpcflow", "asyncio")]
    for logger in loggers:
        logger.addHandler(handler)
    yield
    for logger in loggers:
        logger.removeHandler(handler)
    assert not [record.exc_info for record in records if record.exc_info]
