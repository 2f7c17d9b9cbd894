"""What the filter takes from its loader, what it leaves alone, and what it does without one."""

import inspect
import json
import threading
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path

import pytest
from lhotse import CutSet
from nemo.collections.common.data.lhotse import cutset, dataloader
from nemo.collections.common.data.lhotse.nemo_adapters import LazyNeMoIterator
from nemo.collections.common.tokenizers import CanaryTokenizer, SentencePieceTokenizer
from omegaconf import OmegaConf

from helpers import refused
from speech_files import ANY_SHARE, TIGHT, counts, delivered, drops, manifest, tarred

FLAT = {"bucket_duration_bins": [1, 2], "bucket_batch_size": [4, 4]}
SLOTS = {"source_lang": "en", "target_lang": "en", "taskname": "asr", "pnc": "no", "lang": "en"}


def config_of(own=(), **options):
    source = {"type": "nemo", "manifest_filepath": "m.json"}
    entry = {"type": "checkrail_2d_filter", "input_cfg": [source], **ANY_SHARE, **dict(own)}
    return {"input_cfg": [entry], "use_bucketing": True, **options}


@pytest.fixture
def english(speech):
    return SentencePieceTokenizer(str(speech / "tokenizer/tokenizer.model"))


@pytest.fixture
def canary(english, tmp_path):
    special = CanaryTokenizer.build_special_tokenizer(["transcribe", "en"], tmp_path / "special")
    return CanaryTokenizer({"spl_tokens": special, "en": english})


@pytest.fixture
def their_builder(english):
    """NeMo's sampler builder as a fork has it: the same function in another module."""
    module = vars(dataloader) | {"__name__": "their_fork"}
    exec(inspect.getsource(dataloader.get_lhotse_sampler_from_config), module)

    def build(config):
        config = dataloader.make_structured_with_schema_warnings(OmegaConf.create(config))
        return module["get_lhotse_sampler_from_config"](config, 0, 1, english)[0]

    return build


@pytest.mark.timeout(60)
def test_a_copy_of_the_sampler_builder_gets_a_true_report_or_a_refusal(their_builder, rows, speech):
    manifest(rows)
    with refused("bad-option", "tokenizer"):
        their_builder(config_of(**TIGHT))
    own = {"tokenizer": str(speech / "tokenizer")}
    for name, options in {"1d": FLAT, "2d": TIGHT | {"max_tps": 6}}.items():
        config = config_of(
            {"report_dir": name} | (own if name == "2d" else {}), **options, min_duration=0.8
        )
        assert 0 < sum(map(len, their_builder(config))) == counts(name)["m.json"]["kept"] < 30
    manifest([rows[0] | {"audio_filepath": "gone.wav"}])
    with refused("missing-audio"):
        list(their_builder(config_of(**FLAT)))


def test_a_file_that_leads_to_no_loader_is_refused(their_builder, rows):
    manifest(rows)
    Path("inputs.yaml").write_text(json.dumps(config_of({"bins": [2]})["input_cfg"]))
    with refused("loader-unknown", "cannot be reached"):
        their_builder({"input_cfg": "inputs.yaml", **FLAT})


def test_a_file_whose_outer_entries_cannot_be_seen_is_refused(loader, rows, monkeypatch):
    manifest(rows)
    Path("inputs.yaml").write_text(json.dumps(config_of()["input_cfg"]))
    sources = [{"type": "group", "input_cfg": "inputs.yaml"}]
    # NeMo 2.2 takes a file only as the loader's own input_cfg.
    if version("nemo-toolkit").startswith("2.2."):
        sources = "inputs.yaml"
    assert len(delivered(loader([], None, input_cfg=sources))) == counts()["m.json"]["kept"] == 39

    # A fork's parse_group, in whose frames the entry has another name.
    module = dict(vars(cutset))
    exec(inspect.getsource(cutset.parse_group).replace("grp_cfg", "their_entry"), module)
    monkeypatch.setattr(cutset, "parse_group", module["parse_group"])
    with refused("loader-unknown", "not in a file"):
        loader([], None, input_cfg=sources)
    assert len(delivered(loader("m.json"))) == 39


def test_where_the_dataset_cannot_be_seen_rows_need_a_text(rows):
    """A fork's own loader builder calls NeMo's sampler builder, which is given no dataset."""

    def rows_sampled():
        config = dataloader.make_structured_with_schema_warnings(
            OmegaConf.create(config_of(**FLAT))
        )
        return sum(map(len, dataloader.get_lhotse_sampler_from_config(config, 0, 1)[0]))

    audio = [{key: row[key] for key in ("audio_filepath", "duration")} for row in rows]
    manifest(audio)
    with refused("manifest-text", '"" for no speech'):
        rows_sampled()
    manifest([row | {"text": ""} for row in audio])
    assert rows_sampled() == sum(row["duration"] <= 2 for row in rows)


def test_a_cutset_with_no_sampler_behind_it_holds_the_kept_rows(rows):
    manifest(rows)
    cuts = cutset.read_cutset_from_config(config_of(**FLAT, perturb_speed=True))[0]
    assert (
        sum(1 for _ in cuts)
        == counts()["m.json"]["kept"]
        == sum(row["duration"] <= 2 for row in rows)
    )


def test_the_callers_config_is_untouched_and_no_thread_runs(rows, english, nemo_log):
    manifest(rows * 30)
    config = OmegaConf.create(config_of(**TIGHT, bucket_buffer_size=9, shuffle_buffer_size=9))
    before, threads = OmegaConf.to_container(config), set(threading.enumerate())
    batches = iter(dataloader.get_lhotse_dataloader_from_config(config, 0, 1, {}, english).sampler)
    next(batches)
    assert set(threading.enumerate()) <= threads
    assert OmegaConf.to_container(config) == before
    assert "turned off the loader's concurrent_bucketing" in nemo_log.text


def test_with_concurrent_bucketing_off_nothing_is_written(loader, rows, nemo_log):
    loader(manifest(rows), concurrent_bucketing=False)
    assert "reading-thread" not in nemo_log.text


@pytest.mark.parametrize("prompt", [None, "canary"])
def test_a_row_is_tokenised_once(loader, rows, english, canary, prompt):
    texts, encode = [], english.text_to_ids
    english.text_to_ids = lambda text: texts.append(text) or encode(text)
    manifest([row | SLOTS for row in rows])
    delivered(loader("m.json", tokenizer=canary if prompt else english, prompt_format=prompt))
    assert sum(text == rows[-1]["text"] for text in texts) == 1
    assert [drop["tokens"] > 100 for drop in drops()] == [True]


@pytest.mark.parametrize("fault", [{"pnc": "maybe"}, {"lang": "xx"}, {"pnc": None}], ids=str)
def test_a_late_row_that_cannot_be_prompted_is_named_or_skipped(loader, rows, canary, fault):
    rows = [row | SLOTS for row in rows]
    rows[30] = {key: value for key, value in (rows[30] | fault).items() if value is not None}
    with refused("not-tokenized", "m.json, line 31"):
        delivered(loader(manifest(rows), tokenizer=canary, prompt_format="canary"))
    assert (
        len(delivered(loader("m.json", {"skip_bad": True}, canary, prompt_format="canary"))) == 38
    )


def test_a_canary_model_whose_loader_has_no_prompt_format(loader, rows, canary):
    manifest([row | SLOTS for row in rows])
    assert delivered(loader("m.json", tokenizer=canary, prompt_format="canary"))
    with refused("no-prompt-format"):
        loader("m.json", tokenizer=canary)


def test_text_is_asked_for_only_where_a_tokenizer_reads_it(loader, rows, nemo_log):
    manifest([{key: row[key] for key in ("audio_filepath", "duration")} for row in rows])
    with refused("manifest-text"):
        loader("m.json")
    with refused("manifest-text"):
        loader("m.json", **FLAT)
    assert len(delivered(loader("m.json", ANY_SHARE, None, **FLAT))) > 20
    assert "It has 40 rows with no 'text'" in nemo_log.text
    with refused("bad-option", "max_tps"):
        loader("m.json", ANY_SHARE, None, **FLAT, max_tps=9)


def test_cuts_that_hold_their_tokens_need_no_tokenizer(loader, rows):
    cuts = CutSet(LazyNeMoIterator(manifest(rows))).to_eager()
    for cut in cuts:
        cut.supervisions[0].tokens = list(range(len(cut.supervisions[0].text.split())))
    cuts.to_file("cuts.jsonl")
    source = [{"type": "lhotse", "cuts_path": Path("cuts.jsonl")}]
    assert delivered(loader(source, tokenizer=None)) == delivered(loader(source, None, None))
    assert counts() == {"cuts.jsonl": {"kept": 39, "too-many-tokens": 1}}
    with refused("not-tokenized", "m.json, line 1", "the loader has no tokenizer"):
        delivered(loader("m.json", tokenizer=None))


def test_paths_may_be_path_objects(loader, rows):
    source = {"type": "nemo", "manifest_filepath": Path(manifest(rows))}
    assert (
        len(delivered(loader([source], {"report_dir": Path("r")}))) == counts("r")["m.json"]["kept"]
    )


def test_another_manifest_beside_input_cfg_is_refused(loader, rows):
    assert delivered(loader(manifest(rows), manifest_filepath="m.json"))
    with refused("bad-config", "NeMo would ignore 'other.json'"):
        loader("m.json", manifest_filepath="other.json")


@pytest.fixture
def their_type():
    """Registers a parser as a fork would, for one test."""
    before = set(cutset.get_known_config_data_types())
    yield lambda name, parser: cutset.data_type_parser(name)(parser)
    for name in set(cutset.get_known_config_data_types()) - before:
        del cutset.KNOWN_DATA_CONFIG_TYPES[name]


def test_an_entry_above_that_may_change_rows_is_refused(loader, rows, their_type):
    manifest(rows)
    their_type("their_wrapper", cutset.read_cutset_from_config)
    with refused("loader-unknown", "their_wrapper", "inside the filter"):
        loader([config_of() | {"type": "their_wrapper"}], None)


def test_rows_that_a_sources_own_type_leaves_out_are_counted(loader, rows, their_type):
    cuts = CutSet(LazyNeMoIterator(manifest(rows[:-1])))
    their_type("theirs", lambda entry: (cuts.filter(lambda cut: cut.id != "7"), False))
    assert len(delivered(loader([{"type": "theirs"}]))) == 38
    assert [(drop["reason"], drop["place"]) for drop in drops()] == [
        ("source-filter", "theirs, id 7")
    ]


@pytest.mark.parametrize(
    ("kind", "options", "ranks", "repeats"),
    [
        ("plain", {"shard_seed": "trng", "shuffle": True}, 2, True),
        ("plain", {"shard_seed": "trng", "shuffle": True}, 1, False),
        ("plain", {"shard_seed": "trng"}, 2, False),
        ("plain", {"shard_seed": 7, "shuffle": True}, 2, False),
        ("tarred", {"shard_seed": "trng", "shuffle": True}, 2, False),
        ("tarred", {"shard_seed": 7}, 2, True),
    ],
    ids=str,
)
def test_a_seed_that_repeats_rows_across_ranks_is_refused(
    loader, rows, monkeypatch, kind, options, ranks, repeats
):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    source = manifest(rows) if kind == "plain" else [tarred(rows)]
    with refused("shard-seed", "Set shard_seed to") if repeats else nullcontext():
        assert delivered(loader(source, force_finite=True, **options))


@pytest.mark.parametrize("kind", ["manifest", "cuts"])
@pytest.mark.slow
def test_the_drop_share_is_that_of_the_whole_source(loader, kind):
    rows = [
        {"audio_filepath": f"{n}.wav", "duration": 0.4 if n < 10_100 else 1, "text": ""}
        for n in range(21_000)
    ]
    source = manifest(rows)
    if kind == "cuts":
        CutSet(LazyNeMoIterator(source, metadata_only=True)).to_file("cuts.jsonl")
        source = [{"type": "lhotse", "cuts_path": "cuts.jsonl"}]
    options = {"metadata_only": True, "min_duration": 0.5, "bucket_batch_size": [2000, 2000]}
    assert len(delivered(loader(source, **options))) == 10_900


@pytest.mark.timeout(120)
def test_a_source_that_never_ends_and_loses_every_row_ends_the_run(loader, rows, their_type):
    cuts = CutSet(LazyNeMoIterator(manifest(rows[:1]), metadata_only=True))
    their_type("theirs", lambda entry: (cuts.repeat().shuffle(buffer_size=2), True))
    with refused("too-many-drops", "theirs", "every row"):
        next(iter(loader([{"type": "theirs"}], max_duration=0.1)))
