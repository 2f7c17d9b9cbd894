import os
import shutil
import stat
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import checkrail
from checkrail.core.io import cache
from checkrail.core.io.cache_folders import SHARED, own_folder
from checkrail.core.io.outputs import atomic_write
from helpers import cli, python

GET = """
    from checkrail.core.io.cache import cached
    def build(entry):
        print("built")
        (entry.folder / "data").write_text("x")
    entry = cached("test", build, sources=["a"], content=1)
"""


class Builder:
    def __init__(self, size=1, lasting=True):
        self.size, self.lasting, self.builds = size, lasting, 0

    def build(self, entry):
        self.builds += 1
        entry.is_cached &= self.lasting
        with atomic_write(entry.folder / "part" / "data") as file:
            file.truncate(self.size)

    def get(self, source="a", content=1, **more):
        return cache.cached("test", self.build, sources=[source], content=content, **more)


def sources():
    return sorted(listing.sources[0] for listing in cache.listings())


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}


@pytest.fixture(autouse=True)
def _own_temporary_folder(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)


def test_an_entry_is_built_once_for_each_key():
    builder = Builder()
    for _ in range(2):
        for key in ({}, {"source": "b"}, {"options": 2}, {"packages": ["numpy"]}):
            assert (builder.get(**key).folder / "part/data").is_file()
    assert builder.builds == 4


def test_of_jobs_that_miss_together_one_builds():
    builder, start = Builder(), threading.Barrier(4)

    def job(_):
        start.wait()
        return builder.get()

    with ThreadPoolExecutor(4) as pool:
        folders = {entry.folder for entry in pool.map(job, range(4))}
    assert (builder.builds, len(folders)) == (1, 1)


def test_any_change_to_checkrails_code_changes_the_key():
    shutil.copytree(Path(checkrail.__file__).parent, "copy/checkrail")
    copy = {"PYTHONPATH": "copy"}
    assert ["built" in python(GET, variables=copy) for _ in range(2)] == [True, False]
    with open("copy/checkrail/nemo/data/manifest.py", "a") as file:
        file.write("MAX_SECONDS = 5\n")
    assert "built" in python(GET, variables=copy)


def test_it_is_private_even_in_a_folder_that_all_can_write():
    Path("cache").mkdir()
    Path("cache").chmod(0o1777)
    Builder().get()
    assert modes(own_folder()) == {0o700, 0o600}
    assert os.listdir("cache") == [own_folder().name]


def test_a_shared_folder_gives_its_permissions_but_takes_no_private_source():
    shared = Path("cache", SHARED).absolute()
    shared.mkdir(parents=True)
    shared.chmod(0o2770)
    Path("public.json").touch(0o644)
    Path("private.json").touch(0o600)
    before = os.umask(0o077)
    try:
        assert Builder().get("public.json").folder.parent == shared
    finally:
        os.umask(before)
    assert modes(shared) == {0o2770, 0o660}
    assert Builder().get("private.json").folder.parent == own_folder()
    assert sources() == ["private.json", "public.json"]


def test_new_content_supersedes_an_entry_once_no_job_uses_it():
    builder = Builder()
    held = builder.get(content=1)
    builder.get(content=2)
    assert (held.folder / "part/data").is_file()
    del held
    builder.get(content=3)
    assert sources() == ["a"]


def test_the_least_recently_used_go_when_it_is_full(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 10 * 2**20)
    builder = Builder(size=3 * 2**20)
    held = builder.get("in use")
    for source in ("old", "used again", "newer", "used again", "newest"):
        time.sleep(0.02)
        builder.get(source)
    assert sources() == ["in use", "newer", "newest", "used again"]
    assert held.folder.is_dir()


def test_a_kept_entry_outlives_its_object_and_clear():
    folder = Builder().get("kept").keep()
    Builder().get("\x1b[2Jfree")
    Path("cache/notes.txt").write_text("mine")
    listed = cli("cache").output
    assert "Found 2" in listed
    assert "\\x1b[2Jfree" in listed
    assert "Removed 1" in cli("cache", "--clear").output
    assert (sources(), folder.is_dir(), Path("cache/notes.txt").exists()) == (["kept"], True, True)


@pytest.mark.parametrize("harm", ["cut", "remove", "discard"])
def test_a_damaged_entry_is_built_again(harm):
    builder = Builder(size=9)
    entry = builder.get()
    data = entry.folder / "part/data"
    {"cut": lambda: data.write_text("x"), "remove": data.unlink, "discard": entry.discard}[harm]()
    builder.get()
    assert (builder.builds, data.stat().st_size) == (2, 9)


def test_a_result_that_rests_on_a_passing_state_is_not_cached():
    builder = Builder(lasting=False)
    entries = [builder.get(), builder.get()]
    assert (builder.builds, sources()) == (2, [])
    assert all((entry.folder / "part/data").is_file() for entry in entries)
    del entries
    assert os.listdir("tmp") == []


def test_a_failed_or_killed_build_leaves_nothing_for_long():
    def fail(entry):
        raise KeyError

    with pytest.raises(KeyError):
        cache.cached("test", fail, sources=["a"], content=1)
    assert cache.listings() == []
    python(GET.replace('print("built")', "import os; os.kill(os.getpid(), 9)"), status=-9)
    assert "unfinished" in cli("cache").output
    Builder().get("b")
    assert sources() == ["b"]


def test_an_unusable_cache_gives_the_same_result_in_private(caplog):
    Path("cache").touch()
    entry = Builder().get()
    assert (entry.folder / "part/data").is_file()
    assert (entry.is_cached, entry.folder.stat().st_mode & 0o077) == (False, 0)
    assert "cache-unusable" in caplog.text


def test_a_killed_jobs_temporary_folder_goes_and_a_living_ones_stays():
    start = "import os; from checkrail.core.io.cache import temporary; entry = temporary()\n"
    python(f"{start}os.kill(os.getpid(), 9)", status=-9)
    assert len(os.listdir("tmp")) == 1
    entries = [cache.temporary(), cache.temporary()]
    assert sorted(Path("tmp").absolute().iterdir()) == sorted(entry.folder for entry in entries)
