"""Stock configs, drawn at random, train the same before and after `adopt`."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml

from helpers import ROOT, cli, ranks
from speech_files import manifest
from speech_models import written
from speech_twins import in_tars, numbered, recorded, stock_config

ONE_RANK, TWO_RANKS = range(40), range(40, 56)


def drawn(seed, devices):
    """A stock config, its adopted twin after some later changes, and where to stop that one."""
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    def data(name, first, kind):
        # Stock hangs if tars give the ranks different numbers of batches.
        rows = numbered(range(first, first + 4 * int(rng.integers(15, 30))))
        if kind == "tars":
            return in_tars(rows, f"{seed}{name}")
        if kind == "one":
            return {
                "manifest_filepath": manifest(rows[: -rng.integers(1, 4)], f"{seed}{name}.json")
            }
        paths = [
            manifest(rows[:17], f"{seed}{name}1.json"),
            manifest(rows[17:], f"{seed}{name}2.json"),
        ]
        return {"manifest_filepath": ",".join(paths) if kind == "commas" else paths}

    kind = ("one", "commas", "list", "tars")[seed % 4]
    loader = data("a", 100, kind) | {"batch_size": one_of(2, 3, 4), "num_workers": one_of(0, 0, 2)}
    loader |= {"drop_last": one_of(False, True), "shuffle": one_of(True, True, False)}
    loader |= one_of({}, {"num_buckets": 4})
    if kind == "tars":
        loader["num_workers"] = 0
    else:
        loader |= one_of({}, {"max_duration": 1.3, "min_duration": 0.5})
    gain = {"gain": {"prob": 1.0, "min_gain_dbfs": 6, "max_gain_dbfs": 6}}
    speed = {
        "prob": 1.0,
        "sr": 16000,
        "resample_type": "fft",
        "min_speed_rate": 1.1,
        "num_rates": 1,
    }
    loader |= one_of(
        {}, {"augmentor": gain}, {"augmentor": {"speed": speed}}, {"trim_silence": True}
    )
    trainer = {"devices": devices, "max_epochs": 2, "accumulate_grad_batches": one_of(1, 1, 2, 3)}
    trainer |= one_of(
        {},
        {"check_val_every_n_epoch": 2},
        {"val_check_interval": one_of(0.25, 0.5)},
        {"val_check_interval": one_of(2, 4)},
        {"val_check_interval": one_of(5, 11), "check_val_every_n_epoch": None},
    )
    trainer |= one_of({}, {}, {}, {"limit_train_batches": one_of(5, 0.8)})
    trainer |= one_of({}, {}, {"max_steps": 13, "max_epochs": -1})
    sched = one_of(
        {"name": "CosineAnnealing", "warmup_steps": 3, "min_lr": 0.01},
        {"name": "CosineAnnealing", "warmup_ratio": 0.3, "min_lr": 0.01},
        {"name": "NoamAnnealing", "d_model": 4, "warmup_steps": 5},
    )
    stock = stock_config(loader, trainer, sched)
    sizes = one_of([30, 1], [24, 12], [9, 5])
    plan = written({"bucket_duration_bins": [0.7, 1.1], "bucket_batch_size": sizes}, "plan.yaml")
    more = one_of([], ["--bins", plan], ["--bins", plan])
    result = cli("nemo", "adopt", written(stock), "trainer.devices=-1", *more, "-o", "mine.yaml")
    assert result.exit_code == 0, result.output
    mine = yaml.safe_load(Path("mine.yaml").read_text())
    new_data, new_epochs = one_of({}, data("b", 500, kind)), one_of({}, {"max_epochs": 3})
    for config in (stock, mine):
        config["model"]["train_ds"] |= new_data
        config["trainer"] |= {"devices": devices} | new_epochs
    return stock, mine, one_of(None, ("validation", 1), ("validation", 6), ("epoch", 1))


def by_epoch(books):
    """For each epoch and step: the rate, and the rows of all ranks."""
    epochs = {}
    for batches in zip(*(book["batches"] for book in books), strict=True):
        assert len({(batch["epoch"], batch["rate"]) for batch in batches}) == 1
        rows = [row for batch in batches for row in batch["rows"]]
        epochs.setdefault(batches[0]["epoch"], []).append((batches[0]["rate"], rows))
    return list(epochs.values())


def assert_twins(config, stock_books, own_books):
    loader, trainer = config["model"]["train_ds"], config["trainer"]
    step, accumulation = loader["batch_size"] * len(stock_books), trainer["accumulate_grad_batches"]
    assert len(own_books[0]["validations"]) == len(stock_books[0]["validations"])
    stock, own = by_epoch(stock_books), by_epoch(own_books)
    assert len(own) == len(stock)
    orders, stock_audio = [], {text: audio for e in stock for _, rows in e for text, *audio in rows}
    for number, (theirs, ours) in enumerate(zip(stock, own, strict=True)):
        expected, found = ([text for _, rows in e for text, *_ in rows] for e in (theirs, ours))
        orders.append(found)
        # Ranks that would be idle repeat a row.
        assert len(found) - len(set(found)) < len(stock_books)
        is_cut = number == len(stock) - 1 and trainer["max_steps"] > 0
        if is_cut:
            # The last update may pass max_steps, and a validation may wait for a step of its own.
            extra = sum(len(rows) for _, rows in ours[-accumulation - 1 :])
            assert -step < len(found) - len(expected) < step + extra
        else:
            assert abs(len(found) - len(expected)) < step
        if "limit_train_batches" not in trainer and not is_cut:
            assert set(found) >= set(expected)
            assert loader["drop_last"] or set(found) == set(expected)
        for text, *audio in (row for _, rows in ours for row in rows):
            assert audio == pytest.approx(stock_audio.get(text, audio), rel=1e-5)
        assert_rates_follow_the_data(theirs, ours, accumulation, is_cut)
    if loader["shuffle"] and not loader.get("is_tarred"):
        assert len(set(map(tuple, orders))) == len(orders)
        assert orders[0] != sorted(orders[0])


def assert_rates_follow_the_data(theirs, ours, accumulation, is_cut):
    """Each update has the rate that stock has after as much data, within one of stock's batches."""
    stock_seen, seen = (np.cumsum([0, *(len(rows) for _, rows in e)]) for e in (theirs, ours))
    # An epoch may differ by what drop_last drops.
    scale = 1 if is_cut else stock_seen[-1] / seen[-1]
    for first in range(0, len(ours), accumulation):
        batch = np.searchsorted(stock_seen, scale * seen[first], "right") - 1
        if batch >= len(theirs):
            break
        nearby = [rate for rate, _ in theirs[max(batch - 1, 0) : batch + 2]]
        assert ours[first][0] in nearby


@pytest.mark.parametrize("seed", ONE_RANK)
def test_on_one_rank(seed):
    stock, mine, stop = drawn(seed, 1)
    assert_twins(stock, [recorded(stock)], [recorded(mine, stop)])


@pytest.mark.slow
def test_on_two_ranks():
    cases = [drawn(seed, 2) for seed in TWO_RANKS]
    Path("cases.json").write_text(json.dumps(cases))
    ranks(f"""
        import json
        sys.path[:0] = {[str(ROOT / "tests/support"), str(ROOT / "demos")]}
        from speech_twins import recorded
        cases = json.load(open("cases.json"))
        books = [(recorded(stock), recorded(mine, stop)) for stock, mine, stop in cases]
        with open(f"books{{rank}}.json", "w") as file:
            json.dump(books, file)
    """)
    books = [json.loads(Path(f"books{rank}.json").read_text()) for rank in range(2)]
    for (stock, *_), *of_ranks in zip(cases, *books, strict=True):
        assert_twins(stock, *zip(*of_ranks, strict=True))
    assert Counter(path.name for path in Path().glob("checkrail_report*")) == {
        "checkrail_report": 1
    }
