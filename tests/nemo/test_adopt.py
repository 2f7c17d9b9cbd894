"""From a stock config to an adopted one, and what `check` foresees of a config."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from lhotse import CutSet
from lightning.pytorch import Trainer
from nemo.collections.asr.models import EncDecCTCModelBPE
from nemo.collections.common.data.lhotse import get_lhotse_dataloader_from_config
from nemo.collections.common.data.lhotse.nemo_adapters import LazyNeMoIterator
from nemo.collections.common.tokenizers import CanaryTokenizer, SentencePieceTokenizer
from omegaconf import OmegaConf

import launch
from checkrail.nemo.configs.overrides import compose, override
from checkrail.nemo.data.nemo_archive import config_in
from checkrail.nemo.data.nemo_version import nemo_is_at_least
from helpers import ROOT, check, cli, python, refused, run
from speech_files import TIGHT, counts, delivered, manifest
from speech_models import QUIET, written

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


@pytest.mark.slow
def test_a_stock_script_trains_with_the_printed_overrides_and_saves_a_stock_model(stock, rows):
    overrides = shlex.split(cli("nemo", "adopt", stock(), f"{DATA}={manifest(rows)}").stdout)
    script = [sys.executable, ROOT / "demos/nemo_train.py", f"--config-path={Path.cwd()}"]
    printed = run([*script, "--config-name=stock", *overrides])
    assert "effective maximum steps = 20" in printed
    assert counts() == {"m.json": {"kept": 74, "ctc-zero-loss": 2, "max-duration": 4}}
    assert "checkrail" not in str(config_in(Path("model.nemo")))
    printed = python(f"""
        import sys
        from lightning.pytorch import Trainer
        trainer = Trainer(max_epochs=1, callbacks=[], **{QUIET})
        trainer.callbacks = [each for each in trainer.callbacks if "checkrail" not in str(each)]
        sys.modules.update(dict.fromkeys(n for n in sys.modules if n.startswith("checkrail")))
        from nemo.collections.asr.models import ASRModel
        model = ASRModel.restore_from("model.nemo")
        model.set_trainer(trainer)
        loader = model.cfg.train_ds.copy()
        loader.manifest_filepath = "{manifest(rows[:7], "new.json")}"
        model.setup_training_data(loader)
        trainer.fit(model)
        print("steps", trainer.global_step)
    """)
    assert "steps 2" in printed


def test_adopt_freezes_nothing_and_its_table_is_that_of_the_run(stock, rows):
    path, given = stock(trainer={"devices": -1}), f"{DATA}={manifest(rows)}"
    config, notes = adopted(path, given)
    before = compose(Path(path), [given]).content
    before["model"]["train_ds"] |= {"checkrail": {"skip_bad": False}, "defer_setup": True}
    assert OmegaConf.to_container(config) == before
    assert cli("nemo", "adopt", "new.yaml").stdout.strip() == ""
    assert (
        "37 of 40 rows are trained on.\n  2 dropped: max-duration\n  1 dropped: ctc-zero" in notes
    )
    old, new = map(int, re.search(r"batches an epoch, on 1 device +(\d+) +(\d+)", notes).groups())
    trainer = Trainer(max_epochs=1, **QUIET)
    trainer.fit(EncDecCTCModelBPE(config.model, trainer))
    assert (old, new) == (10, trainer.global_step)
    summary = check("nemo", "check", "--config", "new.yaml")["summary"]
    assert counts() == {"m.json": {key: amount["rows"] for key, amount in summary.items()}}


def test_a_lhotse_config_keeps_its_very_batches(stock, rows, english):
    CutSet(LazyNeMoIterator(manifest(rows[20:-1], "b.json"))).to_file("cuts.jsonl.gz")
    tags = {"a": "it's, [x]"}
    sources = [
        {"type": "nemo", "manifest_filepath": "${model.data}", "weight": 1, "tags": tags},
        {"type": "lhotse", "cuts_path": "cuts.jsonl.gz", "weight": 9},
    ]
    keys = {"use_lhotse": True, "input_cfg": sources, "batch_size": None, "batch_duration": 8}
    keys |= {"reweight_temperature": [0.5], "max_duration": None, "manifest_filepath": None}
    path, name = stock(keys | {"shard_seed": 3}), f"+model.data={manifest(rows[:20])}"
    assert "no-end" in cli("nemo", "adopt", path, name).stderr
    config, _ = adopted(path, name, "trainer.max_steps=9")
    loader = OmegaConf.to_container(config.model.train_ds)
    assert (loader["input_cfg"][0]["input_cfg"], loader["reweight_temperature"]) == (
        sources,
        [1, 0.5],
    )
    ours, stocks = (
        [[cut.id for cut in cuts] for cuts in batches_of(each, english)]
        for each in (config, OmegaConf.create(compose(Path(path), [name]).content))
    )
    assert ours == stocks


def test_bins_that_lose_a_twentieth_are_refused_unless_the_user_allows_it(stock, rows):
    given = stock(TIGHT | {"use_lhotse": True, "use_bucketing": True}), f"{DATA}={manifest(rows)}"
    refusal = cli("nemo", "adopt", *given).stderr
    assert "over 5% to its bins alone" in refusal
    config, _ = adopted(*given, re.search(r"\S+max_drop_share=1", refusal)[0])
    assert {key: config.model.train_ds[key] for key in TIGHT} == TIGHT
    assert config.model.train_ds.input_cfg == [{"type": "checkrail_2d_filter", "max_drop_share": 1}]


def test_a_model_that_is_only_named_is_adopted_without_its_tokenizer(stock, rows):
    content = yaml.safe_load(Path(stock()).read_text())
    loader = content["model"]["train_ds"] | {"sample_rate": 16000}
    content["model"] = {"train_ds": loader, "tokenizer": {"update_tokenizer": False, "dir": None}}
    written(content | {"init_from_pretrained_model": "stt_en_citrinet_256"}, "stock.yaml")
    _, notes = adopted("stock.yaml", f"{DATA}={manifest(rows)}")
    assert "38 of 40 rows are trained on" in notes


def test_canary_gets_its_prompt_format_and_bins_that_count_it(stock, rows, speech, english):
    sources = [{"type": "nemo", "manifest_filepath": manifest(rows[:-1]), "tags": SLOTS}]
    languages = {"spl_tokens": {"dir": None}, "en": {"dir": str(speech / "tokenizer")}}
    path = stock(
        {"use_lhotse": True, "input_cfg": sources, "max_duration": None},
        tokenizer={"type": "agg", "langs": languages},
        prompt_format="canary",
        transf_decoder={"config_dict": {"max_sequence_length": 512}},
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
    short = "model.transf_decoder.config_dict.max_sequence_length=12"
    assert "past-decoder" in cli("nemo", "adopt", path, short).stderr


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


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("+model.train_ds.use_dali=true", "'~model.train_ds.use_dali'"),
        ("+model.train_ds.batch_duration=60", "'~model.train_ds.batch_duration'"),
        ("+model.train_ds.trim_silense=true", "'~model.train_ds.trim_silense'"),
        ("+model.train_ds.checkrail.skip=true", "skip_bad"),
        ("+model.train_ds.augmentor.echo.prob=1", "Invalid perturbation name"),
        ("model.decoder._target_=nemo.collections.asr.modules.SpeakerDecoder", "model-unknown"),
        ("+model.adapter.name=x", "model-unknown"),
        ("+model.freeze_updates={enabled:true,modules:{encoder:200}}", "steps-kept"),
        ("+exp_manager.checkpoint_callback_params.every_n_train_steps=9", "steps-kept"),
        ("trainer.max_epochs=-1", "no-end"),
        ("+model.validation_ds.manifest_filepath=gone.json", "gone.json: It cannot be read"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(stock, rows, change, words):
    result = cli("nemo", "adopt", stock(), f"{DATA}={manifest(rows)}", change, "-o", "new.yaml")
    assert (result.exit_code, words in result.stderr) == (1, True), result.stderr
    assert not Path("new.yaml").exists()


def test_every_command_composes_a_config_with_its_defaults_and_overrides(stock, rows, speech):
    cuts = CutSet(LazyNeMoIterator(manifest(rows[:-1]))).to_eager()
    min(cuts, key=lambda cut: cut.duration).supervisions[0].cer = 0.9
    cuts.to_file("cuts.jsonl")
    stock({"use_lhotse": True, "max_cer": 0.5, "cuts_path": "cuts.jsonl"})
    Path("mine.yaml").write_text("defaults: [stock, _self_]")
    given = "--config", "mine.yaml", "model.train_ds.max_duration=2"
    found = {key: n["rows"] for key, n in check("nemo", "check", *given)["summary"].items()}
    longer = sum(row["duration"] > 2 for row in rows[:-1])
    by_cer = {"max-cer": 1} if nemo_is_at_least(2, 7) else {}
    assert found == {"kept": 39 - longer - len(by_cer), "max-duration": longer, **by_cer}
    plan = check("nemo", "estimate", *given)["summary"]
    assert plan["bucket_duration_bins"][-1][0] == 2


def test_a_config_with_defaults_and_hydra_settings(stock, rows):
    stock()
    Path("mine.yml").write_text("defaults: [stock, _self_]\nname: mine\nhydra: {run: {dir: here}}")
    assert (
        cli("nemo", "adopt", "mine.yml", f"{DATA}={manifest(rows)}", "-o", "new.yaml").exit_code
        == 0
    )
    config = OmegaConf.load("new.yaml")
    assert (config.name, config.hydra.run.dir, config.model.train_ds.defer_setup) == (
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
        ([f"{DATA}={manifest([rows[0] | {'duration': -1}], 'bad.json')}"], 1, "bad.json, line 1"),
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
    path = stock({"use_lhotse": True, "input_cfg": [source], "manifest_filepath": None})
    assert cli("nemo", "adopt", path, "--output", "new.yaml").exit_code == 0
    entry = OmegaConf.load("new.yaml").model.train_ds.input_cfg[0].input_cfg[0]
    assert dict(entry.tags) == {key: "${price}"}
    if key in ("1", "true", "é", "it's"):
        with refused("bad-config", "--output"):
            override(["a"], [tags])
    else:
        adopted(path)
