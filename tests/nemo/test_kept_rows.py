"""A row that the report calls kept reaches the model whole."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
from nemo.collections.asr.data.audio_to_text_lhotse import LhotseSpeechToTextBpeDataset
from nemo.collections.common.tokenizers import SentencePieceTokenizer

from checkrail.nemo.data.nemo_version import nemo_is_at_least
from helpers import check, refused
from speech_files import counts, delivered, drops, manifest, tarred

RATE = {"sampling_rate": 16000}


def wav(name, seconds, rate=16000, channels=1):
    soundfile.write(name, np.full((round(seconds * rate), channels), 0.1), rate)
    return {"audio_filepath": name, "duration": seconds, "text": "go"}


@pytest.fixture
def samples(loader, speech):
    """The length of each row as NeMo's ASR dataset hands it to the model."""
    dataset = LhotseSpeechToTextBpeDataset(
        SentencePieceTokenizer(str(speech / "tokenizer/tokenizer.model"))
    )

    def load(own=(), **options):
        sampler = loader("m.json", own, concurrent_bucketing=False, **options).sampler
        return sorted(length for cuts in sampler for length in dataset[cuts][1].tolist())

    return load


@pytest.mark.parametrize(
    ("file", "fields", "code"),
    [
        ((6,), {"offset": 0}, "offset-with-rate"),
        ((6,), {"offset": 0.1}, "offset-with-rate"),
        ((6,), {"offset": 0.9}, "offset-with-rate"),
        ((1, 6000), {}, "sampling-rate"),
        ((1, 48000), {}, "sampling-rate"),
        ((1,), {"duration": 0.4}, "duration-mismatch"),
    ],
    ids=str,
)
def test_rows_that_stock_loses_or_cuts_short_arrive_whole(samples, nemo_log, file, fields, code):
    odd = wav("odd.wav", *file) | {"duration": 1.0} | RATE | fields
    before = Path(manifest([wav("good.wav", 0.5), odd] * 2)).read_bytes()
    whole = [8000, 8000, 16000, 16000]
    assert samples(None) != whole
    assert samples() == whole
    assert counts() == {"m.json": {"kept": 4}}
    assert "m.json, line 2" in next(line for line in nemo_log.messages if code in line)
    assert check("nemo", "check", "m.json")["counts"] == {code: 2}
    assert Path("m.json").read_bytes() == before


@pytest.mark.parametrize("fields", [{"offset": 0}, {"duration": 1.15}, {"duration": 0.85}], ids=str)
def test_rows_that_stock_loads_are_left_as_they_are(samples, fields):
    manifest([wav("a.wav", 1) | RATE | fields])
    assert samples() == samples(None) != []
    assert list(Path("cache").rglob("manifest.json")) == []


def test_an_offset_is_mended_without_a_look_at_the_audio(samples):
    manifest([wav("a.wav", 6) | RATE | {"offset": 2, "duration": 1}])
    assert samples({"verify_audio": False}) == [16000]


def test_an_offset_past_the_end_is_an_error(loader):
    manifest([wav("a.wav", 1), wav("a.wav", 1) | {"offset": 2}])
    with refused("unreadable-audio", "m.json, line 2"):
        delivered(loader("m.json"))
    assert len(delivered(loader("m.json", {"skip_bad": True}))) == 1


@pytest.mark.parametrize("fields", [{}, RATE], ids=str)
def test_stereo_is_refused_unless_a_channel_is_chosen(loader, samples, fields):
    manifest([wav("two.wav", 1, channels=2) | fields])
    # NeMo 2.2 gives the transcript to the first channel alone.
    assert samples(channel_selector=int(nemo_is_at_least(3, 0))) == [16000]
    Path("c.yaml").write_text("{batch_size: 1, channel_selector: 1}")
    assert check("nemo", "check", "m.json", "--config", "c.yaml")["counts"] == {}
    with refused("multi-channel", "m.json, line 1", "channel_selector"):
        delivered(loader("m.json"))
    assert check("nemo", "check", "m.json")["counts"] == {"multi-channel": 1}


def test_the_cached_check_follows_the_manifest_and_its_audio(loader):
    rows, skipping = [wav("a.wav", 1), wav("b.wav", 1), wav("c.wav", 1)], {"skip_bad": True}
    os.rename("b.wav", "away.wav")
    assert len(delivered(loader(manifest(rows), skipping))) == 2
    (copy,) = Path("cache").rglob("manifest.json")
    written = copy.stat().st_mtime_ns
    assert len(delivered(loader("m.json", skipping))) == 2
    assert copy.stat().st_mtime_ns == written
    copy.unlink()
    assert len(delivered(loader("m.json", skipping))) == 2
    os.rename("away.wav", "b.wav")
    assert len(delivered(loader("m.json", skipping))) == 3
    assert len(delivered(loader(manifest(rows[:1]), skipping))) == 1


def test_a_copy_finds_relative_audio_and_needs_no_cache(loader, monkeypatch, caplog):
    Path("data").mkdir()
    row = wav("data/a.wav", 1) | {"audio_filepath": "a.wav"}
    Path("data/m.json").write_text(json.dumps([row], indent=2))
    Path("a file").touch()
    monkeypatch.setenv("CHECKRAIL_CACHE", "a file")
    assert delivered(loader("data/m.json")) == [("a", 1.0)]
    assert "[cache-unusable]" in caplog.text


def test_shards_find_relative_audio_beside_a_corrected_one_and_when_it_comes_late(loader):
    Path("data").mkdir()
    for shard, blank in enumerate(["", "\n"]):
        row = {"audio_filepath": f"{shard}.wav", "duration": 1, "text": "go"}
        Path(f"data/my shard_{shard}.json").write_text(blank + json.dumps(row))
    wav("data/0.wav", 1)
    with refused("missing-audio", "my shard_1.json, line 2"):
        delivered(loader("data/my shard_{0..1}.json"))
    wav("data/1.wav", 1)
    assert delivered(loader("data/my shard_{0..1}.json")) == [("0", 1.0), ("1", 1.0)]


def test_brackets_are_part_of_a_name_or_else_a_pattern(loader, rows):
    manifest(rows[:9], "part_0.json"), manifest(rows[9:-1], "part_1.json")
    for path in (manifest(rows[:-1], "train (1).json"), "part_(0..1).json"):
        assert (
            len(delivered(loader(path)))
            == check("nemo", "check", path)["summary"]["kept"]["rows"]
            == 39
        )


def test_a_manifest_behind_a_pipe_is_corrected_too(loader, rows):
    Path("m.json").write_text("\n" + Path(manifest(rows)).read_text())
    assert len(delivered(loader("pipe:cat m.json"))) == 39


@pytest.mark.parametrize("name", ["manifest_0.json", "whole.json"])
def test_bad_rows_of_a_tarred_source_are_skipped_and_counted(loader, rows, name):
    source = tarred(rows[:-1]) | ({"manifest_filepath": name} if name == "whole.json" else {})
    first, second, rest = Path(name).read_text().split("\n", 2)
    Path(name).write_text("\n".join([first[:-9], second.replace('"duration"', '"d"'), rest]))
    with refused("bad-json", f"{name}, line 1", f"{name}, line 2"):
        loader([source])
    assert len(delivered(loader([source], {"skip_bad": True}, force_finite=True))) == 37
    assert list(counts().values()) == [{"kept": 37, "bad-json": 1, "manifest-duration": 1}]


def test_the_rows_of_a_ruined_tar_are_counted(loader, rows):
    source = tarred(rows[:-1])
    Path("audio_1.tar").write_text("no tar")
    assert len(delivered(loader([source], force_finite=True))) == 20
    assert list(counts().values()) == [{"kept": 20, "missing-from-tar": 19}]


def test_shards_need_not_be_numbered_from_zero(loader, rows):
    tarred(rows[:-1])
    for shard in range(2):
        os.rename(f"manifest_{shard}.json", f"manifest_{shard + 4}.json")
        os.rename(f"audio_{shard}.tar", f"audio_{shard + 4}.tar")
    files = {
        "manifest_filepath": "manifest_{4..5}.json",
        "tarred_audio_filepaths": "audio_{4..5}.tar",
    }
    with pytest.raises(IndexError):
        delivered(loader([{"type": "nemo", **files}], None, concurrent_bucketing=False))
    assert len(delivered(loader([{"type": "nemo", **files}], force_finite=True))) == 39


def test_rows_that_share_a_file_in_a_tar_keep_their_lines(loader):
    source = tarred([wav("long.wav", 6), wav("b.wav", 1)])
    parts = [("long.wav", 0, 1), ("long-sub1.wav", 1, 4), ("long-sub2.wav", 5, 1)]
    keys = ("audio_filepath", "offset", "duration")
    manifest([dict(zip(keys, part, strict=True), text="go") for part in parts], "manifest_0.json")
    assert len(delivered(loader([source], {"max_drop_share": 1}, force_finite=True))) == 3
    assert [(drop["place"], drop["name"]) for drop in drops()] == [
        ("manifest_0.json, line 2", "long-sub1.wav")
    ]
