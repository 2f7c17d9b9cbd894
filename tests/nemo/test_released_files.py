import json
from pathlib import Path

import pytest
import yaml

from checkrail.nemo.loader.tally import Tally
from helpers import RELEASED, check
from speech_files import ANY_SHARE, counts, delivered, drops, manifest

REPORT = RELEASED / "nemo/report"


@pytest.mark.parametrize(("name", "kept"), [("plan", 38), ("plan_equal_occupancy", 37)])
def test_a_plan_is_taken_by_stock_nemo_the_filter_and_check(loader, rows, speech, name, kept):
    path = RELEASED / f"nemo/{name}.yaml"
    plan = yaml.safe_load(path.read_text())
    stock = delivered(loader(manifest(rows), None, **plan))
    assert delivered(loader("m.json", ANY_SHARE, **plan)) == stock
    result = check("nemo", "check", "m.json", "--config", path, "--tokenizer", speech / "tokenizer")
    assert result["summary"]["kept"]["rows"] == len(stock) == kept


def test_a_report_is_read_whole():
    (plain,) = json.loads((REPORT / "summary.json").read_text())["sources"].values()
    tally = Tally().add_plain(plain)
    assert (tally.read, tally.dropped) == (120, 10)
    assert tally.to_plain() == {key: pytest.approx(amount) for key, amount in plain.items()}


def test_the_same_run_writes_the_same_report(loader, speech):
    Path("audio").symlink_to(speech / "audio")
    rows = list(map(json.loads, (speech / "train.json").read_text().splitlines()))
    del rows[4]["duration"]
    options = {"bucket_duration_bins": [[1.5, 20], [2.7, 40]], "perturb_speed": True}
    delivered(loader(manifest(rows), {"skip_bad": True} | ANY_SHARE, **options))
    assert counts() == counts(REPORT)
    # The wording of a finding may change.
    ours, released = (
        sorted(str(drop | {"finding": "finding" in drop}) for drop in listed)
        for listed in (drops(), drops(REPORT))
    )
    assert ours == released
    assert json.loads(Path("checkrail_report/summary.json").read_text())["format"] == 1
