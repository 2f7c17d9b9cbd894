import json
import pickle
from collections import Counter
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path

import pytest
from lhotse import CutSet
from nemo.collections.common.data.lhotse.nemo_adapters import LazyNeMoIterator
from nemo.collections.common.tokenizers import (
    AggregateTokenizer,
    CanaryTokenizer,
    SentencePieceTokenizer,
)

import sample_data
from helpers import check, ranks, refused
from speech_files import ANY_SHARE, TIGHT, counts, delivered, drops, manifest, tarred


def assert_accounted_for(loader, sources, total, *, for_stock=None, **options):
    """NeMo alone delivers the same rows, and the report adds up to them."""
    stock = delivered(loader(for_stock or sources, None, concurrent_bucketing=False, **options))
    assert delivered(loader(sources, ANY_SHARE, **options)) == stock
    tally = sum(map(Counter, counts().values()), Counter())
    assert (tally["kept"], tally.total(), len(drops())) == (len(stock), total, total - len(stock))
    assert 0 < len(stock) < total
    return tally


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bucketing_2d_strict_mode": False},
        {"max_tps": 6},
        {"max_tps": [5, 7, 5, 7], "min_tps": 4},
        {"min_duration": 0.8, "max_duration": 2},
        {"truncate_duration": 2, "truncate_offset_type": "start"},
        {"bucket_duration_bins": [1, 2], "bucket_batch_size": [3, 3]},
        {
            "use_multimodal_sampling": True,
            "token_equivalent_duration": 0.8,
            "max_tpt": [5, 7, 5, 7],
        },
    ],
    ids=str,
)
def test_every_row_that_nemo_drops_is_counted(loader, rows, options):
    assert_accounted_for(loader, manifest(rows), 40, **TIGHT | options)


def test_copies_that_perturb_speed_pushes_out_are_counted(loader, rows):
    assert_accounted_for(loader, manifest(rows), 120, **TIGHT, perturb_speed=True)
    by_speed = Counter(drop.get("speed") for drop in drops() if drop["reason"] == "too-long")
    assert by_speed[0.9] > by_speed[None] > by_speed[1.1]


def test_the_report_names_the_row_and_adds_up_its_hours(loader, rows):
    delivered(loader(manifest(rows), {"report_dir": "report"}))
    (drop,) = drops("report")
    assert (drop["place"], drop["name"], drop["reason"]) == (
        "m.json, line 40",
        rows[-1]["audio_filepath"],
        "too-many-tokens",
    )
    hours = json.loads(Path("report/summary.json").read_text())["sources"]["m.json"]["kept"][
        "hours"
    ]
    assert hours == pytest.approx(sum(row["duration"] for row in rows[:-1]) / 3600)


def test_the_filter_can_stand_alone_with_its_own_bins_and_tokenizer(loader, rows, speech):
    own = {"bins": [[3, 40]], "tokenizer": str(speech / "tokenizer")}
    plain = {"bucket_duration_bins": None, "bucket_batch_size": None, "batch_size": 4}
    assert len(delivered(loader(manifest(rows), own, None, **plain))) == 39
    with refused("bad-option", "tokenizer"):
        loader("m.json", {"bins": [[3, 40]]}, None, **plain)


def test_bad_options_come_together(loader, rows, tmp_path):
    own = {"tokenizer": str(sample_data.tokenizer(tmp_path / "other", ["abc"])), "skipbad": True}
    with refused(
        "bad-option", "not the model's tokenizer", "Did you mean 'skip_bad'", "Did you mean 'nemo'"
    ) as caught:
        loader([{"type": "memo"}], own, bucket_batch_size=[1])
    assert len(caught.value.findings) == 4


def test_each_language_is_counted_with_its_tokenizer(loader, rows, speech, tmp_path):
    letters = sample_data.tokenizer(tmp_path / "letters", sample_data.WORDS, 26)
    models = {"en": speech / "tokenizer", "xx": letters}
    tokenizer = AggregateTokenizer(
        {k: SentencePieceTokenizer(f"{v}/tokenizer.model") for k, v in models.items()}
    )
    manifest([row | {"lang": ["en", "xx"][n % 2]} for n, row in enumerate(rows)])
    assert_accounted_for(loader, "m.json", 40, **TIGHT, tokenizer=tokenizer)
    Path("plan.yaml").write_text(json.dumps(TIGHT))
    named = [f"--tokenizer={language}={path}" for language, path in models.items()]
    summary = check("nemo", "check", "m.json", "--config", "plan.yaml", *named)["summary"]
    assert summary["kept"]["rows"] == counts()["m.json"]["kept"]
    with refused("not-tokenized", "m.json, line 1", "lang"):
        delivered(loader(manifest(rows), tokenizer=tokenizer))


def test_a_canary_prompt_is_counted_with_its_tags(loader, rows, speech, tmp_path):
    special = CanaryTokenizer.build_special_tokenizer(["transcribe", "en"], tmp_path / "special")
    english = SentencePieceTokenizer(str(speech / "tokenizer/tokenizer.model"))
    tags = {"source_lang": "en", "target_lang": "en", "taskname": "asr", "pnc": "no"}
    source = {"type": "nemo", "manifest_filepath": manifest([row | {"lang": "en"} for row in rows])}
    options = {
        "bucket_duration_bins": [[3, 18]],
        "bucket_batch_size": [4],
        "prompt_format": "canary",
    }
    tokenizer = CanaryTokenizer({"spl_tokens": special, "en": english})
    assert_accounted_for(
        loader,
        [{"type": "group", "tags": tags, "input_cfg": [source]}],
        40,
        tokenizer=tokenizer,
        **options,
    )
    Path("plan.yaml").write_text(json.dumps(options))
    named = [
        f"--tokenizer=spl_tokens={tmp_path / 'special'}",
        f"--tokenizer=en={speech / 'tokenizer'}",
    ]
    manifest([row | tags | {"lang": "en"} for row in rows], "tagged.json")
    summary = check("nemo", "check", "tagged.json", "--config", "plan.yaml", *named)["summary"]
    assert summary["kept"]["rows"] == counts()["m.json"]["kept"]


@pytest.mark.parametrize("kind", ["sharded", "unsharded", "cuts", "shar", "listed", "file"])
def test_other_sources(loader, rows, kind):
    source = tarred(rows) | ({"manifest_filepath": "whole.json"} if kind == "unsharded" else {})
    cuts = CutSet(LazyNeMoIterator(manifest(rows)))
    if kind == "cuts":
        cuts.to_file("cuts.jsonl")
        source = {"type": "lhotse", "cuts_path": "cuts.jsonl"}
    elif kind == "shar":
        Path("shar").mkdir()
        cuts.to_shar("shar", {"recording": "wav"}, shard_size=15)
        source = {"type": "lhotse_shar", "shar_path": "shar"}
    elif kind == "listed":
        source = {
            "type": "nemo",
            "manifest_filepath": [manifest(rows[:9], "a.json"), manifest(rows[9:], "b.json")],
        }
    elif kind == "file":
        Path("inputs.yaml").write_text(json.dumps([source]))
        source = {"type": "group", "input_cfg": "inputs.yaml"}
    # NeMo 2.2 takes neither a plain list of manifests nor a group's file.
    for_stock = None
    if version("nemo-toolkit").startswith("2.2."):
        for_stock = {"listed": "m.json", "file": [tarred(rows)]}.get(kind)
    options = TIGHT | {"force_finite": True, "shuffle": True}
    assert_accounted_for(loader, [source], 40, for_stock=for_stock, **options)


def test_weighted_groups_keep_their_weights_and_run_on(loader, rows):
    sources = [
        {"type": "nemo", "manifest_filepath": manifest(rows[:20], "a.json"), "weight": 3},
        {
            "type": "group",
            "weight": 1,
            "input_cfg": [{"type": "nemo", "manifest_filepath": manifest(rows[20:], "b.json")}],
        },
    ]
    batches = islice(
        loader(sources, metadata_only=False, bucket_buffer_size=50, shuffle_buffer_size=None), 200
    )
    names = [int(name.split("_")[0]) for name, _ in chain(*batches)]
    assert sum(name < 20 for name in names) / len(names) == pytest.approx(0.75, abs=0.05)
    assert set(counts()) == {"a.json", "b.json"}
    assert len(drops()) == 1


def test_rows_missing_from_a_tar_are_counted(loader, rows):
    source = tarred(rows[:-1], without=["3.wav"])
    assert_accounted_for(loader, [source], 39, force_finite=True)
    assert [(d["reason"], d["place"]) for d in drops()] == [
        ("missing-from-tar", "manifest_1.json, line 2")
    ]


@pytest.mark.parametrize("option", ["skip_missing_manifest_entries", "tarred_random_access"])
def test_audio_without_a_row_needs_its_option(loader, rows, option):
    source = tarred(rows[:-1])
    Path("manifest_0.json").write_text("\n" + Path("manifest_0.json").read_text().split("\n", 1)[1])
    with refused("source-failed", "0.wav"):
        delivered(loader([source], force_finite=True))
    assert len(delivered(loader([source], force_finite=True, **{option: True}))) == 38
    assert len(delivered(loader([source | {option: True}], force_finite=True))) == 38


@pytest.mark.parametrize("stated", [{}, {"sampling_rate": 16000}])
def test_the_audios_own_duration_decides(loader, rows, stated):
    longest = max(rows[:-1], key=lambda row: row["duration"])
    manifest([rows[0], longest | stated | {"duration": 1.0}])
    options = {"bucket_duration_bins": [[longest["duration"] - 0.01, 40]], "bucket_batch_size": [4]}
    assert len(delivered(loader("m.json", ANY_SHARE, **options))) == 1
    (drop,) = drops()
    assert (drop["reason"], drop["duration"]) == ("too-long", longest["duration"])
    assert "duration-mismatch" in drop["finding"]


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("name", "code"), [("gone.wav", "missing-audio"), ("noise.wav", "unreadable-audio")]
)
def test_bad_audio_ends_the_run_or_is_skipped(loader, rows, name, code):
    Path("noise.wav").write_text("no audio")
    rows[20]["audio_filepath"] = name
    with refused(code, "m.json, line 21", name):
        delivered(loader(manifest(rows)))
    assert len(delivered(loader("m.json", {"skip_bad": True, "report_dir": "r"}))) == 38
    assert counts("r")["m.json"][code] == 1
    assert len(delivered(loader("m.json", metadata_only=True))) == 39


@pytest.mark.timeout(60)
@pytest.mark.parametrize("workers", [0, 1])
def test_dropping_everything_from_an_endless_source_ends_the_run(loader, rows, workers):
    options = {"bucket_duration_bins": [[0.1, 5]], "bucket_batch_size": [4], "num_workers": workers}
    with pytest.raises(Exception, match=r"loses every row.*too-long: 40.*Add a longer bin"):
        next(iter(loader([tarred(rows)], ANY_SHARE, **options)))


def test_too_many_drops_stop_training(loader, rows):
    with refused("too-many-drops", "max_drop_share = 0.01", "too-many-tokens: 1"):
        delivered(loader(manifest(rows), {"max_drop_share": 0.01}))
    with refused("no-rows"):
        delivered(loader(manifest([])))


def test_a_sampler_behind_the_filter_pickles(loader, rows):
    sampler = pickle.loads(pickle.dumps(loader(manifest(rows)).sampler))
    assert sum(len(batch) for batch in sampler) == 39


@pytest.mark.slow
def test_counts_add_up_over_two_ranks_and_their_workers(rows, speech):
    manifest(rows)
    source = tarred(rows)
    logs = ranks(f"""
        import torch, checkrail
        from nemo.collections.common.data.lhotse import get_lhotse_dataloader_from_config
        from nemo.collections.common.tokenizers import SentencePieceTokenizer

        class Size(torch.utils.data.Dataset):
            def __getitem__(self, cuts):
                return sum("_dup" not in cut.id for cut in cuts)

        checkrail.register("nemo")
        tokenizer = SentencePieceTokenizer("{speech}/tokenizer/tokenizer.model")
        plain = dict(type="nemo", manifest_filepath="m.json")
        for name, source in dict(plain=plain, tarred={source}).items():
            own = dict(type="checkrail_2d_filter", report_dir=name, input_cfg=[source])
            config = dict(input_cfg=[own], bucket_duration_bins=[[3, 40]], bucket_batch_size=[4])
            config.update(use_bucketing=True, force_finite=True, num_workers=2)
            config.update(shard_seed=0 if name == "plain" else "randomized")
            loader = get_lhotse_dataloader_from_config(config, rank, 2, Size(), tokenizer)
            dist.barrier()
            total = torch.tensor(sum(loader))
            dist.all_reduce(total)
            print(name, "delivered", total.item())
    """)
    assert "plain delivered 39" in logs[0]
    assert counts("plain") == {"m.json": {"kept": 39, "too-many-tokens": 1}}
    # NeMo gives each of the four workers the whole of a tarred source.
    assert "tarred delivered 156" in logs[0]
    assert counts("tarred") == {source["manifest_filepath"]: {"kept": 156, "too-many-tokens": 4}}
    assert len(drops("plain")) == len(drops("tarred")) == 1
