"""From a stock config to training behind the filter, and what `check` foresees of a config."""

import json
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from lhotse import CutSet
from nemo.collections.common.data.lhotse import get_lhotse_dataloader_from_config
from nemo.collections.common.data.lhotse.nemo_adapters import LazyNeMoIterator
from nemo.collections.common.tokenizers import CanaryTokenizer, SentencePieceTokenizer
from omegaconf import OmegaConf

import launch
from checkrail.nemo.configs.overrides import compose, override
from checkrail.nemo.data.nemo_version import nemo_is_at_least
from helpers import ROOT, check, cli, refused, run
from speech_files import TIGHT, counts, delivered, manifest, tarred

DATA = "model.train_ds.manifest_filepath"
SLOTS = {"source_lang": "en", "target_lang": "en", "taskname": "asr", "pnc": "no"}


@pytest.fixture
def stock(speech):
    """Writes a config for NeMo's old loader, with the usual keys and these changes."""

    def write(train_ds=(), trainer=(), **model_keys):
        model = yaml.safe_load(Path(launch.shipped("checkrail_ctc_tiny.yaml")).read_text())["model"]
        model["tokenizer"]["dir"] = str(speech / "tokenizer")
        model["optim"]["sched"] = {"name": "CosineAnnealing", "warmup_steps": 1}
        model["train_ds"] = {
            **{"manifest_filepath": "???", "sample_rate": "${model.preprocessor.sample_rate}"},
            **{"batch_size": 4, "shuffle": True, "max_duration": 2.5, "is_tarred": False},
            "num_buckets": 6,
            **dict(train_ds),
        }
        usual = {"devices": 1, "accelerator": "cpu", "max_epochs": 2, "max_steps": -1}
        quiet = {"logger": False, "enable_checkpointing": False}
        config = {"model": model | model_keys, "trainer": usual | quiet | dict(trainer)}
        Path("stock.yaml").write_text(yaml.safe_dump(config))
        return "stock.yaml"

    return write


def adopted(path, *given):
    """The new config, which the printed overrides and --output must agree on."""
    printed = cli("nemo", "adopt", path, *given)
    assert printed.exit_code == 0, printed.stderr
    assert cli("nemo", "adopt", path, *given, "--output", "new.yaml").exit_code == 0
    config = OmegaConf.load("new.yaml")
    for repeated in ([], given):
        composed = compose(Path(path), [*repeated, *shlex.split(printed.stdout)])
        assert composed.content == OmegaConf.to_container(config)
    return config, printed.stderr


def batches_of(config, tokenizer):
    settings = OmegaConf.to_container(config.model.train_ds, resolve=True) | {"force_finite": True}
    loader = get_lhotse_dataloader_from_config(settings, 0, 1, {}, tokenizer)
    return list(getattr(loader.dataset, "sampler", loader.sampler))


@pytest.fixture
def english(speech):
    return SentencePieceTokenizer(str(speech / "tokenizer/tokenizer.model"))


@pytest.mark.parametrize("kind", ["plain", "tarred"])
@pytest.mark.slow
def test_a_stock_config_trains_its_epochs_with_the_printed_overrides_alone(stock, rows, kind):
    given = [f"{DATA}={manifest(rows)}"]
    if kind == "tarred":
        source = tarred(rows)
        given = [f"{DATA}={source['manifest_filepath']}", "model.train_ds.is_tarred=true"]
        given.append(f"+model.train_ds.tarred_audio_filepaths='{source['tarred_audio_filepaths']}'")
    overrides = shlex.split(
        cli(
            "nemo", "adopt", stock({"bucket_buffer_size": 50, "shuffle_buffer_size": 0}), *given
        ).stdout
    )
    script = [sys.executable, ROOT / "demos/nemo_train.py", f"--config-path={Path.cwd()}"]
    printed = run([*script, "--config-name=stock", *overrides])
    steps = compose(Path("stock.yaml"), overrides).get("trainer", "max_steps")
    assert 8 < steps < 30
    assert f"Trained {steps} steps" in printed
    assert "Scheduler will not be instantiated" not in printed
    (tally,) = counts().values()
    assert tally["kept"] >= 70
    assert tally["max-duration"] >= 4


def test_the_new_config_is_sound_and_adopting_it_again_changes_nothing(stock, rows, english):
    config, _ = adopted(stock(), f"{DATA}={manifest(rows)}", "+model.train_ds.seed=5")
    loader = config.model.train_ds
    assert (loader.use_lhotse, loader.shard_seed, loader.concurrent_bucketing) == (True, 5, False)
    assert OmegaConf.to_container(loader)["sample_rate"] == "${model.preprocessor.sample_rate}"
    assert min(loader.bucket_batch_size) >= 4 < max(loader.bucket_batch_size)
    batches = batches_of(config, english)
    assert config.trainer.max_steps == 2 * len(batches)
    result = check("nemo", "check", "--config", "new.yaml")
    assert result["summary"]["kept"]["rows"] == sum(map(len, batches))
    assert set(result["counts"]) <= {"max-duration", "too-many-tokens", "ctc-zero-loss"}
    assert cli("nemo", "adopt", "new.yaml").stdout.strip() == ""


def test_a_lhotse_config_keeps_its_mix_and_its_batch_duration(stock, rows, english):
    CutSet(LazyNeMoIterator(manifest(rows[20:-1], "b.json"))).to_file("cuts.jsonl.gz")
    sources = [
        {
            "type": "nemo",
            "manifest_filepath": manifest(rows[:20]),
            "weight": 1,
            "tags": {"a": "it's, [x]"},
        },
        {"type": "lhotse", "cuts_path": "cuts.jsonl.gz", "weight": 9},
    ]
    keys = {"use_lhotse": True, "input_cfg": sources, "batch_size": None, "batch_duration": 8}
    keys |= {"reweight_temperature": [0.5], "perturb_speed": True, "max_duration": None}
    config, _ = adopted(stock(keys))
    assert config.model.train_ds.input_cfg[0].input_cfg == sources
    assert config.model.train_ds.reweight_temperature == [1, 0.5]
    batches = batches_of(config, english)
    assert sum(map(len, batches)) == 3 * 39
    assert max(len(cuts) * max(cut.duration for cut in cuts) for cuts in batches) <= 8
    assert config.trainer.max_steps == -1


def test_bins_that_are_there_stay(stock, rows):
    config, _ = adopted(stock(TIGHT | {"use_lhotse": True}), f"{DATA}={manifest(rows)}")
    assert {key: config.model.train_ds[key] for key in TIGHT} == TIGHT


@pytest.mark.parametrize(
    "tokenizer",
    [None, {"update_tokenizer": False, "dir": None}],
    ids=str,
)
def test_a_model_with_no_tokenizer_at_hand_gets_1d_bins(stock, rows, tokenizer):
    config, notes = adopted(stock(tokenizer=tokenizer), f"{DATA}={manifest(rows)}")
    assert "bins-1d" in notes
    assert sum(map(len, batches_of(config, None))) == sum(row["duration"] <= 2.5 for row in rows)


def test_canary_gets_its_prompt_format_and_bins_that_count_it(stock, rows, speech, english):
    sources = [{"type": "nemo", "manifest_filepath": manifest(rows[:-1]), "tags": SLOTS}]
    languages = {"spl_tokens": {"dir": None}, "en": {"dir": str(speech / "tokenizer")}}
    path = stock(
        {"use_lhotse": True, "input_cfg": sources, "max_duration": None},
        tokenizer={"type": "agg", "langs": languages},
        prompt_format="canary",
    )
    Path(path).write_text(
        Path(path).read_text() + "spl_tokens: {model_dir: special, tokens: [transcribe, en]}\n"
    )
    assert "no-prompt-format" in check("nemo", "check", "--config", path)["counts"]
    config, _ = adopted(path)
    assert not Path("special").exists()
    special = CanaryTokenizer.build_special_tokenizer(["transcribe", "en"], "special")
    tokenizer = CanaryTokenizer({"spl_tokens": special, "en": english})
    assert sum(map(len, batches_of(config, tokenizer))) == 39
    assert check("nemo", "check", "--config", "new.yaml")["counts"] == {}


def test_each_part_of_a_multi_config_is_moved(stock, rows, english):
    parts = {
        name: {"manifest_filepath": manifest(rows[n:-1:2], f"{name}.json"), "batch_size": 2}
        for n, name in enumerate("ab")
    }
    top = {
        "use_lhotse": True,
        "multi_config": True,
        "seed": 0,
        "shard_seed": "trng",
        "manifest_filepath": None,
    }
    config, _ = adopted(stock(top | parts))
    assert sum(map(len, batches_of(config, english))) == 39
    assert (set(counts()), config.model.train_ds.shard_seed) == ({"a.json", "b.json"}, 0)


def test_what_the_old_loader_did_is_kept_or_refused(stock, rows):
    trainer = {"devices": -1, "val_check_interval": 0.5, "accumulate_grad_batches": 2}
    path = stock(
        {"trim_silence": True}, trainer, validation_ds={"manifest_filepath": f"${{{DATA}}}"}
    )
    both = f"{manifest(rows[:20], 'a.json')},{manifest(rows[20:], 'b.json')}"
    refusal = cli("nemo", "adopt", path, f"{DATA}='{both}'")
    assert (refusal.exit_code, "'~model.train_ds.trim_silence'" in refusal.stderr) == (1, True)
    config, notes = adopted(path, f"{DATA}='{both}'", "model.train_ds.trim_silence=false")
    assert config.model.train_ds.input_cfg[0].input_cfg[0].manifest_filepath == ["a.json", "b.json"]
    assert config.model.validation_ds.manifest_filepath == both
    steps = config.trainer.limit_train_batches
    assert (config.trainer.val_check_interval, config.trainer.max_steps) == (
        steps // 2,
        2 * -(-steps // 2),
    )
    assert "trainer.devices=N" in notes


def test_a_config_with_defaults_and_hydra_settings(stock, rows):
    stock()
    Path("mine.yml").write_text("defaults: [stock, _self_]\nname: mine\nhydra: {run: {dir: here}}")
    assert (
        cli("nemo", "adopt", "mine.yml", f"{DATA}={manifest(rows)}", "-o", "new.yaml").exit_code
        == 0
    )
    config = OmegaConf.load("new.yaml")
    assert (config.name, config.hydra.run.dir, config.model.train_ds.use_lhotse) == (
        "mine",
        "here",
        True,
    )


def test_wrong_calls_name_their_cure_and_overwrite_nothing(stock, rows):
    before = Path(stock()).read_text()
    for arguments, status, words in [
        ([], 1, f"Add {DATA}=PATH"),
        ([f"{DATA}=gone.json"], 1, "gone.json: It cannot be read"),
        (["model.train_ds.manifest=m.json"], 1, "Could not override"),
        ([f"{DATA}={manifest([rows[0] | {'duration': 0}], 'bad.json')}"], 1, "bad.json, line 1"),
        ([f"{DATA}={manifest(rows)}", "-o", "stock.yaml"], 1, "output-taken"),
        ([f"{DATA}=m.json", "-o", "m.json"], 1, "output-taken"),
    ]:
        result = cli("nemo", "adopt", "stock.yaml", *arguments)
        assert (result.exit_code, words in result.stderr) == (status, True), result.stderr
    assert Path("stock.yaml").read_text() == before


@given(
    st.text(st.sampled_from("a1e \\'\",:[]{}=é.-"))
    | st.sampled_from(["null", "True", "inf", "1e3"])
)
def test_any_text_survives_as_an_override(text):
    value = [{"key": text, "others": [None, True, 1e-7, 3]}]
    assert OverridesParser.create().parse_override(override(["a"], value)).value() == value


def test_check_reports_a_filter_that_would_never_run(stock, rows):
    source = {"type": "nemo", "manifest_filepath": manifest(rows[:-1])}
    keys = {
        "input_cfg": [{"type": "checkrail_2d_filter", "input_cfg": [source]}],
        "max_duration": 9,
    }
    (finding,) = check("nemo", "check", "m.json", "--config", stock(keys))["findings"]
    assert (finding["severity"], finding["code"]) == ("error", "filter-unused")
    assert "use_lhotse" in finding["problem"]
    keys["use_lhotse"] = True
    assert check("nemo", "check", "--config", stock(keys))["findings"] == []
    assert check("nemo", "check", "--config", stock(keys, {"devices": 2}))["counts"] == {
        "shard-seed": 1
    }
    Path("other.yaml").write_text("names: [cat]")
    assert check("nemo", "check", "m.json", "--config", "other.yaml")["counts"] == {"bad-config": 1}


def test_check_foresees_validation_status(loader, rows):
    manifest(
        [rows[0], rows[1] | {"validation_status": "pass"}, rows[2] | {"validation_status": "no"}]
    )
    Path("c.yaml").write_text(json.dumps({"batch_size": 2}))
    summary = check("nemo", "check", "m.json", "--config", "c.yaml")["summary"]
    assert (
        summary["kept"]["rows"]
        == len(delivered(loader("m.json", None)))
        == (2 if nemo_is_at_least(2, 7) else 3)
    )


def test_estimate_reports_each_error_once(rows, speech):
    manifest([rows[0], rows[1] | {"text": None}])
    assert check("nemo", "estimate", "m.json", "--tokenizer", speech / "tokenizer")["errors"] == 1


@pytest.mark.parametrize("key", ["a b", "x:1,y", "a}", "010", "1", "true", "é", "it's"])
def test_a_key_stays_text_in_a_config_and_in_overrides_or_these_are_refused(stock, rows, key):
    tags = {key: "\\${price}"}
    source = {"type": "nemo", "manifest_filepath": manifest(rows[:-1]), "tags": tags}
    path = stock({"use_lhotse": True, "input_cfg": [source]})
    assert cli("nemo", "adopt", path, "--output", "new.yaml").exit_code == 0
    written = OmegaConf.load("new.yaml").model.train_ds.input_cfg[0].input_cfg[0]
    assert dict(written.tags) == {key: "${price}"}
    if key in ("1", "true", "é", "it's"):
        with refused("bad-config", "--output"):
            override(["a"], [tags])
    else:
        adopted(path)
