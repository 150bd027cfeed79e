import threading

import pytest

from bidwright.storage.parallel import map_in_threads


def test_closed_map_does_not_join_threads():
    """The garbage collector may close it in a thread that holds a lock which joining needs."""
    started, release, ended = threading.Event(), threading.Event(), threading.Event()

    def block_item(item):
        if item:
            started.set()
            release.wait(20)
            ended.set()

    results = map_in_threads(block_item, range(9))
    next(results)
    assert started.wait(20)
    results.close()
    assert not ended.is_set()
    release.set()


def test_failed_map_leaves_no_threads():
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda item: 1 / item, range(-3, 9)))
    assert set(threading.enumerate()) <= before
