"""NeMo's files are read without NeMo, within limits, whatever they hold."""

import gzip
import io
import json
import tarfile
from pathlib import Path

import pytest
from braceexpand import braceexpand
from hypothesis import given
from hypothesis import strategies as st

import sample_data
from checkrail.core import CheckrailError
from checkrail.nemo.data.manifest import read_manifest
from checkrail.nemo.data.nemo_archive import MAX_TOKENIZER_BYTES, tokenizer_in
from checkrail.nemo.data.shards import expand_shards
from helpers import check, cli, refused

CLEAN = "".join(
    json.dumps({"audio_filepath": "a b.wav", "duration": 1.25, "text": text}, ensure_ascii=False)
    + "\n"
    for text in ("north ɛ", "")
)


@given(st.integers(0, len(CLEAN)), st.integers(0, 3), st.binary(max_size=3))
def test_damage_anywhere_gives_sound_rows_or_findings(at, removed, inserted):
    Path("m.json").write_bytes(CLEAN.encode()[:at] + inserted + CLEAN.encode()[at + removed :])
    try:
        rows = list(read_manifest("m.json"))
    except CheckrailError as refusal:
        rows, problems = [], refusal.findings
    else:
        problems = [row.problem for row in rows if row.problem]
    assert problems or len(rows) == 2
    assert all(
        row.problem or (row.fields["duration"] > 0 and row.fields["audio_filepath"]) for row in rows
    )


@pytest.mark.parametrize("line", ['{"a": oops}', "a.wav,1.5,north", '{"image_id": 1}'])
def test_what_is_plainly_no_manifest_is_refused_unread(line):
    Path("m.json").write_text(f"{line}\n" * 10**6)
    result = check("nemo", "check", "m.json", "--no-audio")
    assert result["counts"] == {"not-a-manifest": 1}
    assert "first 1,000 entries" in result["findings"][0]["problem"]


def test_the_limit_on_a_row_holds_inside_gzip():
    Path("m.gz").write_bytes(gzip.compress(CLEAN.encode() + b'{"text": "' + b"a" * 2**25, 1))
    (finding,) = check("nemo", "check", "m.gz", "--no-audio")["findings"]
    assert "16,777,216 characters" in finding["problem"]


@pytest.mark.parametrize("large", ["model_config.yaml", "tokenizer.model"])
def test_the_limits_hold_inside_a_nemo_file(large):
    members = {"model_config.yaml": b"tokenizer: {type: bpe}", "tokenizer.model": b""}
    members[large] += b" " * (MAX_TOKENIZER_BYTES + 1)
    with tarfile.open("m.nemo", "w:gz", compresslevel=1) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    with refused("file-too-large", large):
        tokenizer_in(Path("m.nemo"))


@pytest.mark.parametrize(
    "pattern",
    ["m_{0..99999999999}", "m__OP_0..999_CL_{0..999}", "{a,b}" * 40, "{1..9%s}" % ("9" * 400)],
    ids=range(4),
)
def test_a_pattern_of_too_many_paths_is_refused(pattern):
    with refused("too-large", "100,000"):
        expand_shards(pattern)


def test_a_usual_pattern_gives_its_paths():
    pattern = "{a,b/{c,d}}_{008..11}.json"
    assert expand_shards(pattern) == list(braceexpand(pattern))


@pytest.fixture
def estimate(tmp_path):
    sample_data.speech(tmp_path, utterances=20)
    return "nemo", "estimate", "train.json", "--tokenizer", "tokenizer", "--buckets", 2


def test_a_plan_replaces_only_a_plan(estimate):
    Path("dev.json").write_text(CLEAN)
    Path("config.yaml").write_text("bucket_batch_size: [1]\nbatch_size: 3")
    for name in ("train.json", "dev.json", "config.yaml", "tokenizer/tokenizer.model"):
        before = Path(name).read_bytes()
        assert check(*estimate, "--output", name)["counts"] == {"output-taken": 1}
        assert Path(name).read_bytes() == before
    for _ in range(2):
        assert check(*estimate, "--output", "plan.yaml", "--plot", "plan.png")["errors"] == 0


@pytest.mark.parametrize("number", ["nan", "inf", "-1", "1e308", "9" * 400], ids=range(5))
@pytest.mark.parametrize(
    "option",
    "--buckets --budget --audio-weight --token-seconds --joint-weight --fits".split(),
)
def test_an_absurd_number_is_refused(estimate, option, number):
    values = [1, number, 1] if option == "--fits" else [number]
    assert cli(*estimate, option, *values).exit_code in (1, 2)
