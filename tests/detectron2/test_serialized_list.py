import collections
import copy
import gc
import math
import multiprocessing
import os
import pickle
import struct
import tracemalloc
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data.common import DatasetFromList, MapDataset
from detectron2.structures import BoxMode
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from torch.utils.data import DataLoader, Dataset

from checkrail.core import CheckrailError
from checkrail.detectron2 import SerializedList
from checkrail.detectron2.storage.codec import Encoder
from checkrail.detectron2.storage.store import write_store
from helpers import RELEASED, check, python, refused

RECORDS = [{"image_id": n, "annotations": [{"bbox": [n / 3, 2.5, 7, 9]}] * n} for n in range(6)]

KEYS = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary()
DTYPES = npst.scalar_dtypes() | npst.unicode_string_dtypes()
VALUES = st.recursive(
    KEYS
    | st.floats()
    | st.complex_numbers()
    | st.integers(-(2**200), 2**200)
    | st.binary().map(bytearray)
    | st.sampled_from(BoxMode)
    | st.sets(st.integers(0, 9))
    | st.frozensets(st.integers(0, 9))
    | npst.arrays(DTYPES, npst.array_shapes(min_dims=0, min_side=0, max_side=3))
    | npst.arrays(DTYPES, 1).map(lambda array: array[0]),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(KEYS | st.tuples(KEYS), inner)
        | st.dictionaries(KEYS, inner).map(collections.OrderedDict)
    ),
    max_leaves=8,
)


def exactly(value):
    """A form that differs wherever a type or a bit does."""
    kind = type(value)
    if isinstance(value, (np.ndarray, np.generic)):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return kind, [(exactly(key), exactly(entry)) for key, entry in value.items()]
    if isinstance(value, (list, tuple)):
        return kind, [exactly(entry) for entry in value]
    if isinstance(value, (float, complex)):
        return kind, struct.pack("2d", value.real, value.imag)
    return kind, value


@given(st.lists(VALUES, max_size=4))
def test_records_come_back_exactly(records):
    SerializedList(iter(records), "s")
    assert exactly(list(SerializedList.open("s"))) == exactly(records)


def test_arrays_come_back_writable_and_in_their_order():
    mask = np.asfortranarray(np.arange(6, dtype=np.uint8).reshape(2, 3))
    read, strided = SerializedList([(mask, mask[:, ::2])], "s")[0]
    assert (read.flags.f_contiguous, read.flags.writeable) == (True, True)
    assert (read.tolist(), strided.tolist()) == (mask.tolist(), [[0, 2], [3, 5]])


def test_it_is_a_dataset_and_a_sequence():
    records = SerializedList(RECORDS)
    assert isinstance(records, Dataset)
    assert isinstance(records, Sequence)
    assert records[-6] == records[np.uint8(0)] == records[torch.tensor(0)] == RECORDS[0]
    assert (records[4:0:-2], list(reversed(records))) == (RECORDS[4:0:-2], RECORDS[::-1])
    assert records.index(RECORDS[2]) == 2
    assert (len(SerializedList([])), list(SerializedList([], "empty"))) == (0, [])
    for index in (1.9, True, torch.tensor(True), torch.tensor(1.0)):
        with refused("index-type"):
            records[index]


def test_a_wild_index_is_explained_through_detectron2s_wrappers_and_a_worker():
    wrapped = MapDataset(
        DatasetFromList(SerializedList(RECORDS), copy=False, serialize=False), dict
    )
    with pytest.raises(IndexError, match=r"(?s)1412515039.*length 6.*PlainIndexSampler") as caught:
        list(DataLoader(wrapped, sampler=[1412515039], num_workers=1))
    assert isinstance(caught.value, CheckrailError)


def test_building_does_not_hold_the_records():
    tracemalloc.start()
    records = SerializedList(os.urandom(100_000) for _ in range(1000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(records) == 1000
    assert peak < 15e6


def test_many_records_are_compressed_and_read_from_threads():
    rng = np.random.default_rng(0)
    records = [{"polygon": rng.uniform(0, 640, 400).round(2).tolist()} for _ in range(1500)]
    stored = SerializedList(records)
    assert stored.path.stat().st_size < 0.5 * sum(len(pickle.dumps(record)) for record in records)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(stored.__getitem__, range(1500))) == records


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_workers_read_the_file_and_leave_it_to_its_owner(method):
    records = SerializedList([str(number) * 1000 for number in range(1000)])
    assert len(pickle.dumps(records)) < 400
    loader = DataLoader(records, None, num_workers=1, multiprocessing_context=method)
    assert list(loader) == list(records)
    assert records.path.exists()


def test_a_temporary_store_lasts_as_long_as_its_owner_uses_it():
    records = SerializedList(RECORDS)
    path, twin = records.path, copy.deepcopy(records)
    assert path.parent.stat().st_mode & 0o077 == 0
    del records
    gc.collect()
    assert twin[5] == RECORDS[5]
    del twin
    gc.collect()
    assert not path.parent.exists()


def test_a_pickled_list_opens_after_its_owner_let_go_of_it():
    reference = pickle.dumps(SerializedList(RECORDS))
    gc.collect()
    assert pickle.loads(reference)[5] == RECORDS[5]


def test_a_forked_child_that_exits_normally_leaves_the_store():
    path = python("""
        import os, sys
        from checkrail.detectron2 import SerializedList
        records = SerializedList([1])
        if os.fork() == 0:
            sys.exit()
        os.wait()
        assert records.path.exists()
        print(records.path)
    """)
    assert not Path(path.splitlines()[-1]).exists()


def test_a_reference_to_a_rebuilt_store_gives_its_own_records_or_is_refused():
    reference = pickle.dumps(SerializedList([1], "s"))
    SerializedList([2], "s")
    assert list(pickle.loads(reference)) == [1]
    assert "[store-replaced]" in python(f"import pickle; pickle.loads({reference!r})", status=1)


def test_pickle_needs_consent_unless_the_store_is_temporary():
    circular = []
    circular.append(circular)
    records = [{"ratio": Fraction(1, 3)}, np.array([None]), circular]
    assert SerializedList(records)[0] == records[0]
    with refused("needs-pickle", "record 0", "fractions.Fraction"):
        SerializedList(records, "s")
    assert not Path("s").exists()
    SerializedList(records, "s", allow_pickle=True)
    with refused("needs-pickle"):
        SerializedList.open("s")
    loop = SerializedList.open("s", allow_pickle=True)[2]
    assert loop[0] is loop


def test_a_pickle_that_the_file_does_not_declare_is_not_run():
    class Marker:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    with Path("s").open("wb") as file:
        write_store(file, [Encoder(allow_pickle=True)(Marker(), "")])
    with refused("store-damaged", "pickled data"):
        SerializedList.open("s")[0]
    check("detectron2", "verify", "s")
    assert not Path("ran").exists()


def test_every_flipped_bit_and_every_truncation_is_a_clear_error():
    sound = SerializedList(RECORDS[:3], "s").path.read_bytes()
    flipped = (
        sound[:at] + bytes([sound[at] ^ 1 << bit]) + sound[at + 1 :]
        for at in range(len(sound))
        for bit in range(8)
    )
    for number, damaged in enumerate([*flipped, *(sound[:n] for n in range(len(sound)))]):
        Path(f"d{number}").write_bytes(damaged)
        with pytest.raises(CheckrailError) as caught:
            list(SerializedList.open(f"d{number}"))
        assert not isinstance(caught.value, IndexError)


def test_verify_names_the_damaged_record():
    content = bytearray(SerializedList(RECORDS, "s").path.read_bytes())
    assert check("detectron2", "verify", "s")["summary"]["records"] == 6
    content[25] ^= 1
    Path("d").write_bytes(content)
    assert [f["place"][-8:] for f in check("detectron2", "verify", "d")["findings"]] == ["record 0"]


def test_a_newer_format_asks_for_an_upgrade():
    content = bytearray(SerializedList(RECORDS, "s").path.read_bytes())
    content[8] = 2
    Path("d").write_bytes(content)
    with refused("store-too-new", "Upgrade"):
        SerializedList.open("d")


@pytest.mark.parametrize("name", ["format_1.store", "format_1_ab15f94.store"])
def test_a_store_of_format_1_opens(name):
    records = SerializedList.open(RELEASED / "detectron2" / name)
    first = {
        "bbox_mode": BoxMode.XYWH_ABS,
        "size": (2, 3),
        "counts": b"\x00a",
        7: [2**70, -0.0, math.inf, np.float32(1.5), 1j, bytearray(b"b"), {1}, frozenset({2})],
        "array": np.arange(3, dtype="<i2"),
        "ordered": collections.OrderedDict(a=None),
    }
    assert exactly(records[0]) == exactly(first)
    assert records[1:] == [{"file_name": f"{n}.jpg", "polygon": [n / 4] * 30} for n in range(150)]


def test_other_files_are_never_overwritten():
    Path("coco.json").write_text("{}")
    with refused("output-taken"):
        SerializedList(RECORDS, "coco.json")
    assert Path("coco.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("mishap", "status"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", -9),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (9**7, 9**7))", 1),
    ],
    ids=["kill", "full-disk"],
)
def test_a_failed_rebuild_leaves_the_older_store(mishap, status):
    SerializedList(RECORDS, "stores/s")
    code = f"""
        import os, resource, signal
        from checkrail.detectron2 import SerializedList

        def records():
            for number in range(200):
                if number == 100:
                    {mishap}
                yield os.urandom(100_000)

        SerializedList(records(), "stores/s")
    """
    assert ("write-failed" in python(code, status=status)) == (status == 1)
    if status < 0:
        (draft,) = Path("stores").glob(".*.part")
        with refused("store-damaged", "cut short"):
            SerializedList.open(draft)
    assert list(SerializedList.open("stores/s")) == RECORDS
    SerializedList([], "stores/s")
    assert not list(Path("stores").glob(".*.part"))


@pytest.mark.slow
def test_of_several_that_start_together_one_builds():
    printed = python("""
        import multiprocessing, time
        from checkrail.detectron2 import SerializedList

        def records():
            print("building", flush=True)
            time.sleep(2)
            yield from range(5)

        def rank():
            start.wait()
            print(list(SerializedList(records(), "s")), flush=True)

        context = multiprocessing.get_context("fork")
        start = context.Barrier(4)
        for process in [context.Process(target=rank) for _ in range(4)]:
            process.start()
    """)
    assert (printed.count("building"), printed.count("[0, 1, 2, 3, 4]")) == (1, 4)
