import json
from pathlib import Path

import pytest
import torch
from nemo.collections.common.data.lhotse import get_lhotse_dataloader_from_config
from nemo.collections.common.tokenizers import SentencePieceTokenizer
from nemo.utils import logging

import checkrail
import sample_data
from checkrail.nemo.loader import report_writer


@pytest.fixture(scope="session", autouse=True)
def _registered():
    checkrail.register("nemo")


@pytest.fixture(scope="session")
def speech(tmp_path_factory):
    return sample_data.speech(tmp_path_factory.mktemp("speech"), utterances=40)


@pytest.fixture
def rows(speech):
    """Rows of 0.5 to 2.8 s with absolute paths. The last has over 100 tokens."""
    found = map(json.loads, (speech / "train.json").read_text().splitlines())
    return [row | {"audio_filepath": str(speech / row["audio_filepath"])} for row in found]


class Cuts(torch.utils.data.Dataset):
    def __getitem__(self, cuts):
        return [(Path(cut.id).stem, cut.duration) for cut in cuts]


@pytest.fixture
def loader(speech):
    """NeMo's real loader over `sources`, behind the filter unless `own` is None."""
    default_tokenizer = SentencePieceTokenizer(str(speech / "tokenizer/tokenizer.model"))

    def make(sources, own=(), tokenizer=default_tokenizer, **options):
        if isinstance(sources, str):
            sources = [{"type": "nemo", "manifest_filepath": sources}]
        if own is not None:
            sources = [{"type": "checkrail_2d_filter", "input_cfg": sources, **dict(own)}]
        buckets = {"bucket_duration_bins": [[1.5, 20], [3, 40]], "bucket_batch_size": [4, 4]}
        config = {"input_cfg": sources, "shard_seed": 0, **buckets, **options}
        config.setdefault("use_bucketing", config["bucket_duration_bins"] is not None)
        return get_lhotse_dataloader_from_config(config, 0, 1, Cuts(), tokenizer)

    return make


@pytest.fixture
def nemo_log(caplog):
    """NeMo's logger does not propagate, so pytest would not see it."""
    logging._logger.addHandler(caplog.handler)
    yield caplog
    logging._logger.removeHandler(caplog.handler)


@pytest.fixture(autouse=True)
def _closed_reports():
    """Otherwise they are closed at exit, when pytest's streams are gone."""
    yield
    for report in report_writer._writers.values():
        report.close()
