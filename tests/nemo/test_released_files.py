import json
import shutil
from pathlib import Path

import pytest
import yaml

from checkrail.nemo.loader.tally import Tally
from helpers import RELEASED, check
from speech_files import ANY_SHARE, counts, delivered, drops, manifest
from speech_twins import numbered, numbers_in, recorded

every_report = pytest.mark.parametrize(
    "report",
    [RELEASED / "nemo" / name for name in ("report", "ab15f94/report", "0.2.0/report")],
    ids=lambda path: path.parent.name,
)


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("plan", 38),
        ("plan_equal_occupancy", 37),
        ("ab15f94/measured_plan", 38),
        ("0.2.0/plan", 38),
        ("0.2.0/measured_plan", 38),
    ],
)
def test_a_plan_is_taken_by_stock_nemo_the_filter_and_check(loader, rows, speech, name, kept):
    path = RELEASED / f"nemo/{name}.yaml"
    plan = yaml.safe_load(path.read_text())
    stock = delivered(loader(manifest(rows), None, **plan))
    assert delivered(loader("m.json", ANY_SHARE, **plan)) == stock
    result = check("nemo", "check", "m.json", "--config", path, "--tokenizer", speech / "tokenizer")
    assert result["summary"]["kept"]["rows"] == len(stock) == kept


@every_report
def test_a_report_is_read_whole(report):
    (plain,) = json.loads((report / "summary.json").read_text())["sources"].values()
    tally = Tally().add_plain(plain)
    assert (tally.read, tally.dropped) == (120, 10)
    assert tally.to_plain() == {key: pytest.approx(amount) for key, amount in plain.items()}


@every_report
def test_the_same_run_replaces_a_report_with_the_same(loader, speech, report):
    shutil.copytree(report, "checkrail_report")
    for path in Path("checkrail_report").iterdir():
        path.chmod(0o600)
    Path("audio").symlink_to(speech / "audio")
    rows = list(map(json.loads, (speech / "train.json").read_text().splitlines()))
    del rows[4]["duration"]
    options = {"bucket_duration_bins": [[1.5, 20], [2.7, 40]], "perturb_speed": True}
    delivered(loader(manifest(rows), {"skip_bad": True} | ANY_SHARE, **options))
    assert counts() == counts(report)
    # The wording of a finding may change.
    ours, released = (
        sorted(str(drop | {"finding": "finding" in drop}) for drop in listed)
        for listed in (drops(), drops(report))
    )
    assert ours == released
    assert json.loads(Path("checkrail_report/summary.json").read_text())["format"] == 1


@pytest.mark.parametrize("name", ["adopted", "adopted_lhotse"])
def test_an_adopted_config_trains_on_each_row_in_larger_batches(name):
    manifest(numbered(range(100, 180)))
    manifest(numbered([1, 2]), "dev.json")
    content = yaml.safe_load((RELEASED / f"nemo/0.2.0/{name}.yaml").read_text())
    book = recorded(content)
    assert sorted(numbers_in(book)) == sorted(2 * list(range(100, 180)))
    largest = max(len(batch["rows"]) for batch in book["batches"])
    assert largest > content["model"]["train_ds"]["batch_size"]
