"""From the same seeds, the filter's loader gives the very batches that stock's does."""

import copy
import json
import tarfile
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import torch
from lhotse import CutSet
from nemo.collections.common.data.lhotse import get_lhotse_dataloader_from_config
from nemo.collections.common.data.lhotse.nemo_adapters import LazyNeMoIterator
from nemo.collections.common.tokenizers import CanaryTokenizer, SentencePieceTokenizer

from checkrail.nemo.data.nemo_version import nemo_is_at_least
from checkrail.nemo.loader import report_writer
from speech_files import TIGHT, counts, drops, manifest

FLAT = {"bucket_duration_bins": [1.0, 2.2], "bucket_batch_size": [4, 3]}
NO_BINS = {"bucket_duration_bins": None, "bucket_batch_size": None}
UNBUCKETED = NO_BINS | {"use_bucketing": False, "batch_size": 4}
FINITE = {"force_finite": True}
SHUFFLE = {"shuffle": True}
CANARY = {
    "prompt_format": "canary",
    "bucket_duration_bins": [[1.2, 14], [2.2, 16]],
    "bucket_batch_size": [4, 3],
}
CANARY_TAGS = {"source_lang": "en", "target_lang": "en", "taskname": "asr", "pnc": "no"}
TOKENS = {
    "use_multimodal_sampling": True,
    "token_equivalent_duration": 0.08,
    "prompt_format": "llama2",
    "measure_total_length": True,
}
CONVERSATIONS = TOKENS | {
    "audio_locator_tag": "<audio>",
    "bucket_duration_bins": [45, 55],
    "bucket_batch_size": [4, 3],
}


def plain(name, **more):
    return {"type": "nemo", "manifest_filepath": f"{name}.json", **more}


def tars(name, last=2, first=0, **more):
    return {
        "type": "nemo_tarred",
        "manifest_filepath": f"{name}/manifest_{{{first}..{last}}}.json",
        "tarred_audio_filepaths": f"{name}/audio_{{{first}..{last}}}.tar",
        **more,
    }


def group(*entries, kind="group", **more):
    return {"type": kind, "input_cfg": list(entries), **more}


def listed_tars(*weights):
    parts = tars("ta"), tars("tb", 1)
    return {
        "type": "nemo_tarred",
        "manifest_filepath": [
            [p["manifest_filepath"], *weights[n : n + 1]] for n, p in enumerate(parts)
        ],
        "tarred_audio_filepaths": [[part["tarred_audio_filepaths"]] for part in parts],
    }


def questions(kind):
    return {"extra_fields": [{"type": kind, "name": "question", "path": "questions.txt"}]}


SHAR = {"type": "lhotse_shar", "shar_path": "shar_a"}
TEXT = {"type": "txt", "paths": "questions.txt", "language": "en"}
PAIRS = {"type": "txt_pair", "source_paths": "questions.txt", "target_paths": "answers.txt"}
WEIGHTED = [plain("a", weight=0.9), plain("b", weight=0.1)]
WEIGHTED_TARS = [tars("ta", weight=1), tars("tb", 1, weight=9)]

# Each set-up is its sources and the loader's options.
SETUPS = {
    "plain": ([plain("all")], {}),
    "shuffled": ([plain("all")], SHUFFLE),
    "lenient": ([plain("all")], {"bucketing_2d_strict_mode": False}),
    "1D bins": ([plain("all")], FLAT | SHUFFLE),
    "token rates": ([plain("all")], {"min_tps": 4, "max_tps": [5, 7, 5, 7]}),
    "unbucketed": ([plain("all")], UNBUCKETED | SHUFFLE | {"max_duration": 2}),
    "even bins": (
        [plain("all")],
        NO_BINS | {"batch_duration": 6, "num_buckets": 3, "max_duration": 2},
    ),
    "estimated bins": (
        [plain("all")],
        NO_BINS | {"batch_duration": 6, "num_buckets": 3, "min_duration": 0.8},
    ),
    "estimated bins, speeds": (
        [plain("all")],
        NO_BINS
        | {"batch_duration": 6, "num_buckets": 3, "min_duration": 0.8, "perturb_speed": True},
    ),
    "speeds": ([plain("all")], SHUFFLE | {"perturb_speed": True}),
    "speeds, no tokenizer": ([plain("all")], FLAT | {"perturb_speed": True, "tokenizer": None}),
    "no tokenizer": ([plain("all")], FLAT | {"tokenizer": None}),
    "noise": ([plain("all")], FLAT | {"noise_path": "b.json"}),
    "random truncation": ([plain("all")], {"truncate_duration": 2, "max_tps": 6}),
    "padding": ([plain("all")], {"pad_min_duration": 1.3}),
    "windows": ([plain("all")], FLAT | {"cut_into_windows_duration": 1.0, "min_duration": 0.3}),
    "overlapping windows": (
        [plain("all")],
        {"cut_into_windows_duration": 1.5, "cut_into_windows_hop": 0.7},
    ),
    "translations": ([plain("translated")], SHUFFLE),
    "untranscribed": ([plain("untranscribed")], FLAT | {"tokenizer": None}),
    "stated rates": ([plain("rates")], {}),
    "metadata only": ([plain("all")], {"metadata_only": True}),
    "shuffled manifest shards": ([plain("part_{0..3}")], SHUFFLE),
    "sampled fields": ([plain("all", **questions("text_sample"))], {}),
    "weights": (WEIGHTED, SHUFFLE),
    "weights, finite": (WEIGHTED, FINITE),
    "weights, speeds": (WEIGHTED, FINITE | {"perturb_speed": True}),
    "groups": (
        [
            group(*WEIGHTED, weight=1, tags={"task": "x"}),
            plain("all", weight=2, tags={"task": "y"}),
        ],
        {},
    ),
    "cuts": ([{"type": "lhotse", "cuts_path": "cuts.jsonl.gz"}], SHUFFLE),
    "tarred": ([tars("ta")], SHUFFLE),
    "tarred, finite": ([tars("ta")], SHUFFLE | FINITE),
    "tarred, one manifest": ([tars("ta", manifest_filepath="ta/whole.json")], SHUFFLE),
    "tarred, metadata only": ([tars("ta")], SHUFFLE | {"metadata_only": True}),
    "tarred, a line for each row": ([tars("ta", **questions("text_iter"))], FINITE),
    "tarred, weights": (WEIGHTED_TARS, SHUFFLE),
    "tarred, listed": ([listed_tars()], SHUFFLE),
    "tarred, listed with weights": ([listed_tars(0.2, 0.8)], {}),
    "tarred, few open streams": ([listed_tars(0.5, 0.5)], {"max_open_streams": 3}),
    "few open streams": (WEIGHTED, {"max_open_streams": 2}),
    "shar": ([SHAR], {}),
    "shar, finite": ([SHAR], FINITE),
    "shar, listed": ([SHAR | {"shar_path": [["shar_a", 1], ["shar_b", 3]]}], {}),
    "shar and tars": ([SHAR | {"weight": 1}, tars("tb", 1, weight=2)], SHUFFLE),
    "canary": ([group(plain("all"), tags=CANARY_TAGS)], CANARY),
    "canary, tarred": ([tars("ta", tags=CANARY_TAGS)], CANARY | SHUFFLE),
    "text": ([TEXT], UNBUCKETED | FINITE),
    "text pairs": (
        [PAIRS],
        TOKENS | NO_BINS | {"batch_tokens": 90, "num_buckets": 2, "max_tokens": 30} | FINITE,
    ),
    "text pairs, 2D": (
        [PAIRS],
        TOKENS | {"bucket_duration_bins": [[20, 8], [25, 12]], "bucket_batch_size": [3, 2]},
    ),
    "workers": ([plain("all")], SHUFFLE | {"num_workers": 2}),
    "tarred, workers": (
        [tars("ta")],
        SHUFFLE | FINITE | {"num_workers": 2, "shard_seed": "randomized"},
    ),
    "iterable": ([plain("all")], {"force_iterable_dataset": True}),
}
if nemo_is_at_least(3, 0):
    SETUPS |= {
        "listed": ([{"type": "nemo", "manifest_filepath": ["a.json", "b.json"]}], SHUFFLE),
        "a group's file": ([{"type": "group", "input_cfg": "weighted.yaml"}], {}),
        "one temperature": (WEIGHTED_TARS, {"reweight_temperature": 0.5}),
        "listed temperatures": (
            [group(*WEIGHTED, weight=1), plain("all", weight=9)],
            {"reweight_temperature": [0.0, 0.5]},
        ),
        "slices": ([tars("ta")], SHUFFLE | {"slice_length": 5}),
        "marked rows": ([plain("marked")], {}),
        "speeds, token rates": ([plain("all")], {"perturb_speed": True, "max_tps": 6}),
        "conversations": (
            [group(*WEIGHTED_TARS, kind="lhotse_as_conversation", tags={"context": "go"})],
            CONVERSATIONS,
        ),
        "conversations of a manifest": (
            [tars("ta", type="lhotse_as_conversation")],
            CONVERSATIONS | {"max_duration": 2},
        ),
        "conversation files": (
            [{"type": "multimodal_conversation", "manifest_filepath": "talk.jsonl"}],
            CONVERSATIONS,
        ),
        "speech and text": (
            [tars("ta", weight=1, tags={"context": "go"}), PAIRS | {"weight": 1}],
            CONVERSATIONS | {"prompt_format": "t5nmt", "bucket_duration_bins": [15, 30]},
        ),
        "text windows": (
            [TEXT],
            TOKENS
            | UNBUCKETED
            | FINITE
            | {"prompt_format": "plain", "cut_text_into_windows_tokens": 3, "min_tokens": 2},
        ),
    }
DROPS_NOTHING = {"text"}


@pytest.fixture(scope="module")
def data(speech, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parity")
    rows = [json.loads(line) for line in (speech / "train.json").read_text().splitlines()]
    rows = [
        row | {"audio_filepath": str(speech / row["audio_filepath"]), "lang": "en"} for row in rows
    ]
    texts = [row["text"] for row in rows]
    german = [{"alt_text": {"de": {"text": text, "lang": "de"}}} for text in texts[::-1]]
    variants = {
        "all": rows,
        "a": rows[:24],
        "b": rows[24:],
        "translated": [row | more for row, more in zip(rows, german, strict=True)],
        "untranscribed": [{k: v for k, v in row.items() if k != "text"} for row in rows],
        "rates": [
            row | {"sampling_rate": 16000, "duration": round(row["duration"], 2)} for row in rows
        ],
        "marked": [
            row | [{}, {"_skipme": 1}, {}, {"validation_status": "fail"}][n % 4]
            for n, row in enumerate(rows)
        ],
        **{f"part_{n}": rows[n::4] for n in range(4)},
    }
    for name, some in variants.items():
        manifest(some, folder / f"{name}.json")
    for name, some, shards in (("a", rows[:24], 3), ("b", rows[24:], 2)):
        write_tars(folder / f"t{name}", some, shards)
        (folder / f"shar_{name}").mkdir()
        cuts = CutSet(LazyNeMoIterator(folder / f"{name}.json"))
        cuts.to_shar(folder / f"shar_{name}", {"recording": "wav"}, shard_size=8)
    CutSet(LazyNeMoIterator(folder / "all.json")).to_file(folder / "cuts.jsonl.gz")
    (folder / "questions.txt").write_text("\n".join(texts) + "\n")
    (folder / "answers.txt").write_text("\n".join(texts[::-1]) + "\n")
    (folder / "weighted.yaml").write_text(json.dumps(WEIGHTED))
    turns = [
        [
            {
                "from": "User",
                "type": "audio",
                "value": row["audio_filepath"],
                "duration": row["duration"],
            },
            {"from": "Assistant", "type": "text", "value": row["text"]},
        ]
        for row in rows
    ]
    manifest(
        [{"id": f"talk{n}", "conversations": t} for n, t in enumerate(turns)], folder / "talk.jsonl"
    )
    return folder


def write_tars(folder, rows, shards):
    folder.mkdir()
    named = [
        row | {"audio_filepath": Path(row["audio_filepath"]).name, "shard_id": n % shards}
        for n, row in enumerate(rows)
    ]
    manifest(named, folder / "whole.json")
    for shard in range(shards):
        manifest(named[shard::shards], folder / f"manifest_{shard}.json")
        with tarfile.open(folder / f"audio_{shard}.tar", "w") as tar:
            # Not in the manifest's order.
            for row in rows[shard::shards][::-1]:
                tar.add(row["audio_filepath"], Path(row["audio_filepath"]).name)


class Described(torch.utils.data.Dataset):
    def __getitem__(self, examples):
        # Noise and padding draw ids that differ from run to run.
        return [
            repr(e.supervisions) + str(e.duration)
            if hasattr(e, "tracks")
            else repr(e).replace("WatchedRecording", "Recording")
            for e in examples
        ]


@pytest.fixture
def build(speech, data, tmp_path):
    for path in data.iterdir():
        (tmp_path / path.name).symlink_to(path)
    english = SentencePieceTokenizer(str(speech / "tokenizer/tokenizer.model"))

    def make(config, rank=0, ranks=1):
        config, tokenizer = copy.deepcopy(config), english
        if config.get("prompt_format") == "canary":
            special = CanaryTokenizer.build_special_tokenizer(["transcribe", "en"], tmp_path / "s")
            tokenizer = CanaryTokenizer({"spl_tokens": special, "en": english})
        tokenizer = config.pop("tokenizer", tokenizer)
        return get_lhotse_dataloader_from_config(config, rank, ranks, Described(), tokenizer)

    return make


def stock_config(sources, options):
    buffers = {"bucket_buffer_size": 20, "shuffle_buffer_size": 10, "concurrent_bucketing": False}
    return {
        "input_cfg": sources,
        "seed": 1,
        "shard_seed": 1,
        "use_bucketing": True,
        **buffers,
        **TIGHT,
        **options,
    }


def filter_around(*sources, **more):
    return group(*sources, kind="checkrail_2d_filter", max_drop_share=1, **more)


def wrapped(config):
    changes = {"input_cfg": [filter_around(*config["input_cfg"])], "concurrent_bucketing": True}
    if isinstance(config.get("reweight_temperature"), list):
        changes["reweight_temperature"] = [1.0, *config["reweight_temperature"]]
    return config | changes


def run(loader, most=60):
    """Two epochs, or one that does not end. Then the rows that the sampler took are counted too."""
    taken = []
    sampler = getattr(loader.dataset, "sampler", loader.sampler)
    sampler.filter(lambda example: taken.append(1) is None)
    batches = list(islice(loader, most))
    if len(batches) == most:
        return batches, len(taken)
    batches += list(loader)
    return batches, sum(map(len, batches))


def reported():
    for writer in report_writer._writers.values():
        writer.close()
    return sum(map(Counter, counts().values()), Counter())


@pytest.mark.parametrize("name", SETUPS)
def test_the_batches_are_stocks_and_the_report_is_true(build, name):
    config = stock_config(*SETUPS[name])
    stock, _ = run(build(config))
    ours, delivered = run(build(wrapped(config)))
    assert ours == stock
    tally = reported()
    assert tally["kept"] == delivered > 0
    assert (tally.total() > delivered) == (name not in DROPS_NOTHING) == bool(drops())
    assert "missing-from-tar" not in tally
    if '"type": "nemo' in json.dumps(config) and "shar" not in name and "text" not in name:
        assert all(".json, line " in drop["place"] for drop in drops())


@pytest.mark.parametrize(
    "options", [{}, FLAT | {"tokenizer": None}, CANARY], ids=["2D", "1D", "canary"]
)
def test_filters_under_a_mix_leave_its_weights_and_tags_to_nemo(build, options):
    config = stock_config([group(*WEIGHTED, tags=CANARY_TAGS)], options | SHUFFLE)
    each = [filter_around(plain("a"), weight=0.9), filter_around(plain("b"), weight=0.1)]
    ours, delivered = run(build(config | {"input_cfg": [group(*each, tags=CANARY_TAGS)]}))
    assert ours == run(build(config))[0]
    assert reported()["kept"] == delivered


def test_a_filter_inside_an_input_cfg_file(build):
    Path("filter.yaml").write_text(json.dumps([filter_around(plain("all"))]))
    ours, delivered = run(build(stock_config("filter.yaml", {"concurrent_bucketing": True})))
    assert ours == run(build(stock_config([plain("all")], {})))[0]
    assert reported()["kept"] == delivered < 80


@pytest.mark.parametrize("options", [SHUFFLE, FLAT | {"perturb_speed": True}], ids=["2D", "speeds"])
def test_each_of_two_ranks_gets_its_own_batches(build, monkeypatch, options):
    config, delivered = stock_config([plain("all")], options), 0
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        ours = list(build(wrapped(config), rank, 2))
        assert ours == list(build(config, rank, 2))
        delivered += sum("_dup" not in row for batch in ours for row in batch)
    assert reported()["kept"] == delivered


@pytest.mark.parametrize("fusion", ["round_robin", "randomized_round_robin"])
def test_multi_config(build, fusion):
    parts = {
        "speech": stock_config([tars("ta")], {}),
        "text": stock_config([PAIRS], SETUPS["text pairs"][1]),
    }
    top = {
        "multi_config": True,
        "sampler_fusion": fusion,
        "seed": 1,
        "shard_seed": 1,
        **SHUFFLE,
        **FINITE,
    }
    ours = list(build(top | {name: wrapped(part) for name, part in parts.items()}))
    assert ours == list(build(top | parts))
    assert reported()["kept"] == sum(map(len, ours))
    assert len(counts()) == 2


@pytest.mark.parametrize(
    "name", ["weights", "shuffled manifest shards", "tarred, weights", "tarred, few open streams"]
)
def test_corrected_copies_give_the_batches_of_clean_manifests(build, data, name):
    config = stock_config(*SETUPS[name])
    stock, _ = run(build(config))
    for folder in ("ta", "tb"):
        Path(folder).unlink()
        Path(folder).mkdir()
        for path in (data / folder).iterdir():
            Path(folder, path.name).symlink_to(path)
    for path in map(Path, ("a.json", "part_2.json", "ta/manifest_1.json")):
        clean = path.read_text()
        path.unlink()
        path.write_text("\ufeff" + clean.replace("\n", "\r\n\r\n"))
    ours, delivered = run(build(wrapped(config)))
    assert ours == stock
    assert reported()["kept"] == delivered
