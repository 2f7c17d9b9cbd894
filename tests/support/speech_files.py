"""Manifests to write, options that drop some of their rows, and reports to read."""

import json
import tarfile
from pathlib import Path

TIGHT = {
    "bucket_duration_bins": [[1.2, 6], [1.2, 9], [2.2, 8], [2.2, 16]],
    "bucket_batch_size": [4] * 4,
}
ANY_SHARE = {"max_drop_share": 1}


def manifest(rows, path="m.json"):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tarred(rows, without=()):
    """Two shards, with a manifest each and one for both. Files named in `without` are left out."""
    entries = [
        row | {"audio_filepath": Path(row["audio_filepath"]).name, "shard_id": n % 2}
        for n, row in enumerate(rows)
    ]
    manifest(entries, "whole.json")
    for shard in range(2):
        manifest(entries[shard::2], f"manifest_{shard}.json")
        with tarfile.open(f"audio_{shard}.tar", "w") as tar:
            for path in (Path(row["audio_filepath"]) for row in rows[shard::2]):
                if path.name not in without:
                    tar.add(path, path.name)
    return {
        "type": "nemo_tarred",
        "manifest_filepath": "manifest__OP_0..1_CL_.json",
        "tarred_audio_filepaths": "audio_{0..1}.tar",
    }


def delivered(loader):
    return sorted(tuple(row) for batch in loader for row in batch)


def counts(folder="checkrail_report"):
    sources = json.loads(Path(folder, "summary.json").read_text())["sources"]
    return {
        name: {key: amount["rows"] for key, amount in tally.items()}
        for name, tally in sources.items()
    }


def drops(folder="checkrail_report"):
    return [json.loads(line) for line in Path(folder, "dropped.jsonl").read_text().splitlines()]
