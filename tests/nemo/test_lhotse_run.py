"""Adopted configs that already used Lhotse, in Lightning's real loop."""

import re
from pathlib import Path

import numpy as np
import pytest
import yaml

from helpers import RELEASED, cli, python
from speech_files import counts, manifest
from speech_models import written
from speech_twins import Stop, fitted, numbered, numbers_in, recorded, stock_config

LHOTSE = {"use_lhotse": True, "shard_seed": 0, "concurrent_bucketing": False}
WARM = {"name": "CosineAnnealing", "warmup_steps": 20}


def adopted(content, *more):
    result = cli("nemo", "adopt", written(content), *more, "-o", "mine.yaml")
    assert result.exit_code == 0, result.stderr
    return yaml.safe_load(Path("mine.yaml").read_text())


def larger_batches():
    return "--bins", written(
        {"bucket_duration_bins": [0.8, 1.4], "bucket_batch_size": [20, 12]}, "p"
    )


def test_the_batches_are_stocks_and_the_schedule_spans_the_epochs():
    loader = LHOTSE | {"manifest_filepath": manifest(numbered(range(100, 180)))}
    content = stock_config(loader, {"max_epochs": 3, "val_check_interval": 0.5}, WARM)
    ours = recorded(adopted(content))
    # Stock needs these numbers worked out by hand.
    content["trainer"] |= {"max_steps": 60, "val_check_interval": 10}
    assert ours == recorded(content)


@pytest.mark.parametrize("choice", ["bins", "memory"])
def test_new_bins_bring_back_the_rows_that_the_old_ones_dropped(choice):
    rows = manifest(numbered(range(100, 180), lambda n: n / 50 - 1))
    old = {"use_bucketing": True, "bucket_duration_bins": [1.4, 2.0], "bucket_batch_size": [4, 4]}
    content = stock_config(LHOTSE | old | {"manifest_filepath": rows}, {"max_epochs": 1})
    refusal = cli("nemo", "adopt", written(content)).stderr
    assert "too-many-drops" in refusal
    assert "skip_bad" not in refusal

    new = {"bins": larger_batches(), "memory": ("--memory", "40MiB")}[choice]
    table = cli("nemo", "adopt", written(content), *new, "-o", "mine.yaml").stdout
    assert "80 of 80 rows are trained on" in table
    run = recorded(yaml.safe_load(Path("mine.yaml").read_text()))
    assert sorted(numbers_in(run)) == list(range(100, 180))
    assert re.search(rf"batches an epoch.* {len(run['batches'])}\n", table)
    assert "80 of 80 rows are trained on" in cli("nemo", "adopt", "mine.yaml").stderr


def test_another_manifest_is_trained_on_and_the_saved_config_is_stocks():
    content = stock_config(LHOTSE | {"manifest_filepath": manifest(numbered(range(20)))})
    mine = adopted(content, *larger_batches())
    new = {
        "manifest_filepath": manifest(numbered(range(100, 140), lambda n: n / 50 - 1), "new.json")
    }
    mine["model"]["train_ds"] |= new
    model = fitted(mine)
    assert sorted(numbers_in(model.log_book)) == list(range(100, 140))
    assert model.cfg.train_ds == content["model"]["train_ds"] | new


@pytest.mark.parametrize("endless", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_larger_batches_keep_the_data_the_validations_and_the_schedule(endless):
    paths = [manifest(numbered(range(n, n + 240)), f"{n}.json") for n in (100, 400)]
    loader = LHOTSE | {"manifest_filepath": paths[0], "drop_last": True, "bucket_buffer_size": 100}
    trainer = {"max_epochs": 2, "max_steps": 120, "val_check_interval": 20}
    if endless:
        loader |= {"manifest_filepath": None, "shuffle_buffer_size": 200}
        loader["input_cfg"] = [{"type": "nemo", "manifest_filepath": path} for path in paths]
        trainer["limit_train_batches"] = 60
    content = stock_config(loader, trainer, WARM)
    theirs, ours = recorded(content), recorded(adopted(content, *larger_batches()))
    assert len(ours["batches"]) < len(theirs["batches"]) / 2
    assert len(numbers_in(ours)) == pytest.approx(len(numbers_in(theirs)), rel=0.1)
    assert len(ours["validations"]) == len(theirs["validations"]) == 6
    shares, rates = (
        np.linspace(0, 1, len(ours["batches"]), endpoint=False),
        [batch["rate"] for batch in theirs["batches"]],
    )
    expected = np.interp(shares, np.arange(120) / 120, rates)
    np.testing.assert_allclose([batch["rate"] for batch in ours["batches"]], expected, atol=0.06)


def test_a_row_whose_ctc_loss_is_zero_stays_in_its_batch_and_is_not_counted_as_kept():
    rows = numbered(range(100, 120))
    rows[3]["text"] = "1" * 30
    book = recorded(adopted(stock_config(LHOTSE | {"manifest_filepath": manifest(rows)})))
    assert (len(numbers_in(book)), counts()) == (20, {"m.json": {"kept": 19, "ctc-zero-loss": 1}})


def test_a_config_that_a_released_adopt_wrote_still_trains():
    manifest(numbered(range(100, 180)))
    manifest(numbered([1, 2]), "dev.json")
    content = yaml.safe_load((RELEASED / "nemo/adopted.yaml").read_text())
    book = recorded(content)
    assert len(book["batches"]) == content["trainer"]["max_steps"]
    assert sorted(numbers_in(book)) == sorted(2 * list(range(100, 180)))


@pytest.mark.slow
def test_runs_side_by_side_keep_their_own_reports(loader, rows):
    list(loader(manifest(rows[:5], "first.json")))
    python(f"""
        import checkrail
        from nemo.collections.common.data.lhotse import read_cutset_from_config
        checkrail.register("nemo")
        source = dict(type="nemo", manifest_filepath="{manifest(rows[:3], "second.json")}")
        config = dict(input_cfg=[dict(type="checkrail_2d_filter", input_cfg=[source])])
        list(read_cutset_from_config(config)[0])
    """)
    assert counts() == {"first.json": {"kept": 5}}
    assert counts("checkrail_report_2") == {"second.json": {"kept": 3}}


def test_what_the_configs_own_drop_last_leaves_over_is_not_counted_as_kept():
    bins = {
        "bucket_duration_bins": [0.7, 1, 2],
        "bucket_batch_size": [9] * 3,
        "use_bucketing": True,
    }
    loader = LHOTSE | bins | {"manifest_filepath": manifest(numbered(range(100, 180)))}
    book = recorded(adopted(stock_config(loader | {"drop_last": True}, {"max_epochs": 2})))
    trained = len(numbers_in(book))
    assert counts() == {"m.json": {"kept": trained, "drop-last": 160 - trained}}


@pytest.mark.parametrize("first", ["stock", "adopted"])
def test_a_checkpoint_resumes_at_its_place_whichever_batches_it_was_trained_in(first):
    loader = LHOTSE | {"manifest_filepath": manifest(numbered(range(100, 340)))}
    content = stock_config(loader, {"max_epochs": -1, "max_steps": 180}, WARM)
    mine = adopted(content, *larger_batches())
    rates = [batch["rate"] for batch in recorded(content)["batches"]]
    fitted(content if first == "stock" else mine, callbacks=[Stop("epoch", 1)])
    rest = fitted(mine, checkpoint="stopped.ckpt").log_book
    assert len(numbers_in(rest)) == 480
    assert rest["batches"][0]["rate"] == rates[60]


def mixed(count=240, **trainer):
    paths = [manifest(numbered(range(n, n + count)), f"{n}.json") for n in (100_000, 200_000)]
    sources = [{"type": "nemo", "manifest_filepath": path} for path in paths]
    loader = {"use_lhotse": True, "manifest_filepath": None, "input_cfg": sources}
    return stock_config(loader | {"shuffle_buffer_size": 200}, {"max_epochs": -1, **trainer}, WARM)


def test_a_resumed_mix_does_not_train_on_the_same_batches_again():
    mine = adopted(mixed(max_steps=20, val_check_interval=10))
    fitted(mine, callbacks=[stop := Stop("validation", 1)])
    model = fitted(mine, checkpoint="stopped.ckpt")
    assert len(set(numbers_in(stop.log_book)) & set(numbers_in(model.log_book))) < 20
    assert (len(numbers_in(model.log_book)), model.cfg.train_ds.shard_seed) == (40, 0)


@pytest.mark.slow
def test_a_small_stream_in_large_batches_repeats_no_row_and_ends_with_a_validation():
    plan = written({"bucket_duration_bins": [0.8, 1.2, 1.6], "bucket_batch_size": [300] * 3}, "p")
    book = recorded(adopted(mixed(max_steps=400, val_check_interval=100), "--bins", plan))
    repeats = sum(len(b["rows"]) - len({row[0] for row in b["rows"]}) for b in book["batches"])
    assert repeats < 0.15 * len(numbers_in(book))
    assert len(numbers_in(book)) == pytest.approx(1600, rel=0.1)
    assert (len(book["validations"]), book["validations"][-1]) == (4, len(book["batches"]))


def test_epochs_that_never_reach_the_end_of_a_mixed_manifest_are_refused():
    content = mixed(max_steps=100, limit_train_batches=10)
    content["model"]["train_ds"]["bucket_buffer_size"] = 10
    assert "rows-unreached" in cli("nemo", "adopt", written(content)).stderr
