"""NeMo copies rows behind the filter: at other speeds, and with other texts."""

import json
from pathlib import Path

import pytest

from checkrail.core.report import Report
from checkrail.nemo.data.corpus import Corpus
from checkrail.nemo.data.tokens import model_files
from helpers import check, refused
from speech_files import ANY_SHARE, TIGHT, counts, delivered, drops, manifest

FLAT = {"bucket_duration_bins": [1, 2], "bucket_batch_size": [4, 4]}
LENIENT = TIGHT | {"bucketing_2d_strict_mode": False}
BY_DURATION = {"bucket_duration_bins": [1, 2], "bucket_batch_size": None, "batch_duration": 9}


@pytest.fixture
def translated(rows):
    """Every other row also has the texts of two others, so any of the three may not fit."""
    for number in range(0, 40, 2):
        texts = {key: rows[number - back]["text"] for key, back in {"de": 1, "fr": 7}.items()}
        rows[number]["alt_text"] = {k: {"text": text, "lang": k} for k, text in texts.items()}
    return manifest(rows)


def assert_report_is_true(loader, speech, own, options, total):
    """The report and `check` both give what was delivered, which is returned."""
    got = delivered(loader("m.json", own | ANY_SHARE, **options))
    tally = counts()["m.json"]
    assert (tally["kept"], sum(tally.values()), len(drops())) == (len(got), total, total - len(got))
    assert 0 < len(got) < total
    config = options | {"input_cfg": [{"type": "checkrail_2d_filter", **own}]}
    Path("c.yaml").write_text(json.dumps(config))
    tokenizer = f"--tokenizer={speech / 'tokenizer'}"
    result = check("nemo", "check", "m.json", "--config", "c.yaml", tokenizer)
    assert {outcome: amount["rows"] for outcome, amount in result["summary"].items()} == tally
    return got


@pytest.mark.parametrize(
    "options",
    [
        TIGHT,
        TIGHT | {"perturb_speed": True, "max_tps": 6},
        TIGHT | {"perturb_speed": True, "max_tps": [5, 7, 5, 7]},
        BY_DURATION | {"perturb_speed": True, "max_duration": 2, "max_tps": 6},
    ],
    ids=str,
)
def test_each_copy_that_nemo_drops_is_counted_and_no_other(loader, speech, translated, options):
    stock = delivered(loader(translated, None, concurrent_bucketing=False, **options))
    total = 240 if options.get("perturb_speed") else 80
    assert assert_report_is_true(loader, speech, {}, options, total) == stock
    assert "m.json, line 1, alt_text de" in {drop["place"] for drop in drops()}


@pytest.mark.parametrize(
    ("own", "options"),
    [
        ({"max_tps": 5}, TIGHT),
        ({"strict": True}, LENIENT | {"bucket_duration_bins": [[1, 4], [1.5, 6], [2, 8], [3, 40]]}),
        ({}, LENIENT | {"max_tps": [5, 5, 5, 5]}),
        ({"max_tps": [5, 5]}, FLAT),
        ({}, FLAT | {"max_tps": 5, "pretokenize": False}),
        ({"bins": [1, 2]}, BY_DURATION),
    ],
    ids=str,
)
def test_a_limit_that_only_the_filter_knows_drops_all_copies(loader, rows, speech, own, options):
    manifest(rows)
    assert_report_is_true(loader, speech, own, options | {"perturb_speed": True}, 120)


def test_a_loader_without_a_tokenizer_applies_no_token_rate(loader, rows, speech):
    own = ANY_SHARE | {"tokenizer": str(speech / "tokenizer")}
    got = delivered(loader(manifest(rows), own, None, **FLAT, max_tps=5, perturb_speed=True))
    assert 0 < len(got) == counts()["m.json"]["kept"] < 120


def test_the_estimator_sees_the_translations(rows, speech):
    rows[0]["alt_text"] = {"de": {"text": rows[-1]["text"], "lang": "de"}}
    corpus = Corpus((manifest(rows[:-1]),), model_files(speech / "tokenizer"))
    lengths = corpus.lengths(Report())
    assert lengths.count == 40
    assert lengths.tokens.max() > 100


@pytest.mark.parametrize(
    "alt_text",
    ["nord", ["nord"], {"de": "nord"}, {"de": {"text": "nord"}}, {"de": {"text": 1, "lang": "de"}}],
    ids=str,
)
def test_a_malformed_alt_text_stops_the_run_or_is_skipped(loader, rows, alt_text):
    rows[1]["alt_text"] = alt_text
    with refused("manifest-text", "m.json, line 2", "alt_text"):
        loader(manifest(rows))
    assert len(delivered(loader("m.json", {"skip_bad": True}))) == 38
    assert counts()["m.json"]["manifest-text"] == 1
