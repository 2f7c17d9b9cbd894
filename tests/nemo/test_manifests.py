import gzip
import json
import os
from pathlib import Path

import pytest

from checkrail.nemo.data.manifest import read_manifest
from helpers import check, refused
from speech_files import counts, delivered, drops, manifest

ROWS = [
    {"audio_filepath": "a b.wav", "duration": 1.25, "text": "north ɛ"},
    {"audio_filepath": "c.wav", "duration": 2.0004, "text": ""},
]
FIRST, SECOND = (json.dumps(row, ensure_ascii=False) for row in ROWS)
CLEAN = f"{FIRST}\n{SECOND}\n"


@pytest.mark.parametrize(
    "content",
    [
        f"\n{FIRST}\n \n\n{SECOND}\n\n",
        FIRST + SECOND,
        f"{FIRST},\n{SECOND},\n",
        json.dumps(ROWS, indent=2),
        CLEAN.replace("audio_filepath", "audio_filename"),
        CLEAN.replace("1.25", '"1.25"'),
        f"\ufeff{FIRST}\r\n\ufeff{SECOND}\r\n",
        CLEAN.encode("utf-16"),
        gzip.compress(CLEAN.encode(), mtime=0),
    ],
    ids=range(9),
)
def test_manifests_as_people_save_them(content, loader):
    Path("m.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert [row.fields for row in read_manifest("m.jsonl")] == ROWS
    assert delivered(loader("m.jsonl", metadata_only=True)) == [("a b", 1.25), ("c", 2.0004)]
    assert check("nemo", "check", "m.jsonl", "--no-audio")["findings"] == []


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (FIRST.replace("1.25", "0"), "manifest-duration"),
        (FIRST.replace("1.25", "NaN"), "manifest-duration"),
        (FIRST.replace("1.25", '"1,25"'), "manifest-duration"),
        (FIRST.replace('"north ɛ"', "null"), "manifest-text"),
        (FIRST.replace("audio_filepath", "path"), "manifest-audio"),
        (FIRST[:-5], "bad-json"),
        (FIRST[:-1] + ",", "bad-json"),
        ("exported rows", "bad-json"),
        ("17", "manifest-row"),
    ],
)
def test_a_bad_row_stops_the_run_or_is_skipped_and_listed(line, code, loader):
    Path("m.json").write_text(f"{FIRST}\n{line}\n{SECOND}\n")
    with refused(code, "m.json, line 2"):
        loader("m.json", metadata_only=True)
    assert check("nemo", "check", "m.json", "--no-audio")["counts"] == {code: 1}
    assert len(delivered(loader("m.json", {"skip_bad": True}, metadata_only=True))) == 2
    assert counts() == {"m.json": {"kept": 2, code: 1}}
    assert [drop["place"] for drop in drops()] == ["m.json, line 2"]


def test_check_looks_at_the_audio(rows):
    Path("noise.wav").write_text("no audio")
    rows[0]["duration"] += 1
    rows[1]["audio_filepath"], rows[2]["audio_filepath"] = "gone.wav", "noise.wav"
    found = check("nemo", "check", manifest(rows))["findings"]
    assert [(finding["code"], finding["place"]) for finding in found] == [
        ("duration-mismatch", "m.json, line 1"),
        ("missing-audio", "m.json, line 2"),
        ("unreadable-audio", "m.json, line 3"),
    ]


def test_check_with_a_config_foresees_the_filters_drops(rows, speech, loader):
    options = {
        "bucket_duration_bins": [[1.5, 9], [2.2, 20]],
        "bucket_batch_size": [4, 4],
        "min_duration": 0.7,
    }
    model = {"tokenizer": {"dir": "${folder}"}, "train_ds": options | {"use_lhotse": True}}
    Path("c.yaml").write_text(json.dumps({"folder": str(speech / "tokenizer"), "model": model}))
    result = check("nemo", "check", manifest(rows), "--config", "c.yaml")
    delivered(loader("m.json", {"max_drop_share": 1}, **options))
    assert [(f["place"], f["code"]) for f in result["findings"] if f["severity"] == "warning"] == [
        (drop["place"], drop["reason"]) for drop in drops()
    ]
    assert set(counts()["m.json"]) == {"kept", "too-long", "too-many-tokens", "min-duration"}


def test_audio_that_could_not_be_read_once_is_tried_again(rows, loader):
    audio = Path(rows[0]["audio_filepath"]).read_bytes()
    rows[0]["audio_filepath"] = "late.wav"
    Path("late.wav").write_bytes(bytes(len(audio)))
    assert len(delivered(loader(manifest(rows[:3]), {"skip_bad": True}))) == 2
    before = Path("late.wav").stat()
    Path("late.wav").write_bytes(audio)
    os.utime("late.wav", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len(delivered(loader("m.json", {"skip_bad": True}))) == 3


def test_no_copy_of_a_private_manifest_can_be_read_by_others(rows, loader):
    Path("m.json").write_text(json.dumps(rows))
    Path("m.json").chmod(0o600)
    assert delivered(loader("m.json"))
    (copy,) = Path("cache").rglob("manifest.json")
    for path in (copy, Path("checkrail_report/dropped.jsonl")):
        assert path.stat().st_mode & 0o077 == 0
