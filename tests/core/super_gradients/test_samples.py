from pathlib import Path

import sample_data
from helpers import check


def test_a_sheet_without_super_gradients_is_refused_before_any_image_is_read():
    data = sample_data.shapes(Path("data"), train=2, valid=2)
    found = check("super-gradients", "check", data, "--samples", "sheet.png")
    assert (found["counts"], found["summary"]) == ({"missing-package": 1}, {})
    assert not Path("sheet.png").exists()
