"""What stock does where checkrail does otherwise. A failure means a workaround is obsolete."""

import logging
from pathlib import Path

import pytest

from helpers import python
from speech_files import delivered, manifest, tarred


def test_rows_are_dropped_without_a_word(loader, rows, nemo_log):
    shortest = min(row["duration"] for row in rows[:-1])
    options = {"bucket_duration_bins": [[shortest, 40]], "bucket_batch_size": [4]}
    batches = loader(manifest(rows), None, **options)
    nemo_log.clear()
    with nemo_log.at_level(logging.INFO):
        assert len(delivered(batches)) < 5
    assert nemo_log.text == ""


@pytest.mark.slow
def test_the_loader_hangs(rows):
    Path("blank.json").write_text("\n" + Path(manifest(rows)).read_text())
    Path("broken.json").write_text("{\n")
    manifest([rows[0] | {"audio_filepath": "gone.wav"}], "missing.json")
    sources = [{"manifest_filepath": f"{name}.json"} for name in ("blank", "broken", "missing")]
    sources.append({"input_cfg": [tarred(rows)], "max_duration": 0.1})
    printed = python(f"""
        import os, threading
        from nemo.collections.common.data.lhotse import get_lhotse_dataloader_from_config as get
        shared = dict(use_bucketing=True, bucket_duration_bins=[2], batch_size=1)
        loaders = [get(source | shared, 0, 1, {{}}) for source in {sources}]
        readers = [threading.Thread(target=list, args=[loader]) for loader in loaders]
        for reader in readers:
            reader.start()
            reader.join(2)
        print("still waiting:", sum(reader.is_alive() for reader in readers), flush=True)
        os._exit(0)
    """)
    assert "JSONDecodeError" in printed
    assert "still waiting: 4" in printed
