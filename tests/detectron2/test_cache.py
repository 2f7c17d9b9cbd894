"""Stores in the cache. The cache's own rules are tested in tests/core."""

import errno
import fcntl
import json
import os
import pickle
from pathlib import Path

import pytest

from checkrail.core.io.cache_folders import cache_folder
from checkrail.detectron2 import load_coco
from helpers import cli, python, refused


def loaded(width=5, path="coco.json"):
    images = [{"id": n, "file_name": f"{n}.jpg", "width": width, "height": 4} for n in range(3)]
    Path(path).write_text(json.dumps({"images": images, "annotations": [], "categories": []}))
    return load_coco(path, "images")


def stores():
    return set(cache_folder().rglob("*.store"))


def test_a_superseded_store_goes_unless_it_is_open():
    running = loaded(1)
    for width in range(2, 6):
        latest = loaded(width).path
    assert stores() == {running.path, latest}


def test_only_its_user_can_read_a_store():
    before = os.umask(0o022)
    try:
        path = loaded().path
    finally:
        os.umask(before)
    assert [found.stat().st_mode & 0o077 for found in (path, *path.parents[:2])] == [0, 0, 0]


@pytest.mark.slow
def test_clearing_spares_a_running_job_whose_workers_start_later():
    Path("records.pickle").write_bytes(pickle.dumps(loaded()))
    assert "Removed 0" in cli("cache", "--clear").stdout
    assert python("import pickle; print(len(pickle.load(open('records.pickle', 'rb'))))") == "3\n"


def test_clearing_removes_a_store_that_is_no_longer_open():
    records = loaded()
    assert "Removed 0" in cli("cache", "--clear").stdout
    del records
    assert "Removed 1" in cli("cache", "--clear").stdout
    assert stores() == set()


def test_a_damaged_record_is_rebuilt_at_the_next_start():
    path = loaded().path
    content = bytearray(path.read_bytes())
    content[30] ^= 1
    path.write_bytes(content)
    with refused("store-damaged", "rebuilt at the next start"):
        list(loaded())
    assert len(list(loaded())) == 3


def test_a_file_system_without_locks_neither_hangs_nor_loses_a_store(monkeypatch):
    def flock(file, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    running, later = loaded(1), loaded(2)
    assert stores() == {running.path, later.path}
