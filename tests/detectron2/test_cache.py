import errno
import fcntl
import json
import os
import pickle
import signal
import tempfile
from pathlib import Path

from checkrail.detectron2 import SerializedList, load_coco
from checkrail.detectron2.storage import tidy
from checkrail.detectron2.storage.cache import stores_folder
from helpers import cli, python, refused


def loaded(width=5, path="coco.json"):
    images = [{"id": n, "file_name": f"{n}.jpg", "width": width, "height": 4} for n in range(3)]
    Path(path).write_text(json.dumps({"images": images, "annotations": [], "categories": []}))
    return load_coco(path, "images")


def test_a_superseded_store_goes_with_its_lock_unless_it_is_open():
    running = loaded(1)
    for width in range(2, 6):
        latest = loaded(width).path
    assert set(stores_folder().glob("*.store")) == {running.path, latest}
    assert len(list(stores_folder().iterdir())) <= 4


def test_the_least_recently_used_store_goes_when_the_cache_is_full(monkeypatch):
    first, second = loaded(path="a.json").path, loaded(path="b.json").path
    for path in (first, second):
        os.utime(path, (1, 1))
    loaded(path="a.json")
    monkeypatch.setattr(tidy, "MAX_CACHE_BYTES", 2.5 * first.stat().st_size)
    third = loaded(path="c.json").path
    assert set(stores_folder().glob("*.store")) == {first, third}


def test_clearing_spares_a_running_job_whose_workers_start_later():
    records = loaded()
    Path("records.pickle").write_bytes(pickle.dumps(records))
    assert "Removed 0" in cli("detectron2", "cache", "--clear").stdout
    assert python("import pickle; print(len(pickle.load(open('records.pickle', 'rb'))))") == "3\n"
    del records
    assert "Removed 1" in cli("detectron2", "cache", "--clear").stdout
    assert list(stores_folder().iterdir()) == []


def test_a_damaged_record_is_rebuilt_at_the_next_start():
    path = loaded().path
    content = bytearray(path.read_bytes())
    content[30] ^= 1
    path.write_bytes(content)
    with refused("store-damaged", "rebuilt at the next start"):
        list(loaded())
    assert len(list(loaded())) == 3


def test_the_temporary_store_of_a_killed_process_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    code = """
        import os
        from checkrail.detectron2 import SerializedList
        records = SerializedList([1])
        os.kill(os.getpid(), 9)
    """
    python(code, variables={"TMPDIR": str(tmp_path)}, status=-signal.SIGKILL)
    living = SerializedList([2])
    for store in (stores := list(tmp_path.glob("checkrail-*/*.store"))):
        os.utime(store, (1, 1))
    new = SerializedList([3])
    assert len(stores) == 2
    assert set(tmp_path.glob("checkrail-*")) == {living.path.parent, new.path.parent}


def test_a_file_system_without_locks_neither_hangs_nor_loses_a_store(monkeypatch):
    def flock(file, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    running, later = loaded(1), loaded(2)
    assert set(stores_folder().glob("*.store")) == {running.path, later.path}
