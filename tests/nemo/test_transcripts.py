"""Rows that teach nothing, beside the losses that NeMo gives them."""

import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from omegaconf import OmegaConf

from helpers import check
from sample_data import WORDS
from speech_files import manifest
from speech_models import ASR, built, config, written

CONVOLUTIONS = {
    "_target_": f"{ASR}.modules.ConvASREncoder",
    "feat_in": 40,
    "activation": "relu",
    "jasper": [
        {"filters": 64, "repeat": 1, "kernel": [11], "stride": [2], "dilation": [1]}
        | {"dropout": 0.0, "residual": False}
    ],
}


def borderline(seconds_a_word):
    """Rows around the limit, with repeated tokens, and durations that the manifest rounds."""
    rng, rows = np.random.default_rng(0), []
    for number in range(90):
        words = rng.choice([*WORDS[:2], "keel"], rng.integers(4, 12))
        samples = int(16000 * seconds_a_word * len(words) * rng.uniform(0.7, 1.4))
        soundfile.write(f"{number}.wav", rng.uniform(-0.5, 0.5, samples), 16000)
        seconds, text = round(samples / 16000, 1), " ".join(words)
        rows.append({"audio_filepath": f"{number}.wav", "duration": seconds, "text": text})
    return manifest(rows)


@pytest.mark.parametrize(
    ("kind", "encoder", "seconds_a_word", "more"),
    [
        ("ctc", {"subsampling": "dw_striding", "subsampling_factor": 8}, 0.19, {}),
        ("ctc", {"causal_downsampling": True}, 0.09, {"perturb_speed": True}),
        ("hybrid", {"subsampling": "stacking"}, 0.09, {"max_duration": 0.9}),
        ("characters", CONVOLUTIONS, 0.12, {}),
    ],
)
def test_the_rows_listed_are_those_whose_loss_is_zero(speech, kind, encoder, seconds_a_word, more):
    content = config(kind, speech / "tokenizer")
    own = content["model"]
    own["encoder"] = encoder if kind == "characters" else own["encoder"] | encoder
    model = built(kind, content).eval()
    loader = {"manifest_filepath": borderline(seconds_a_word), "use_lhotse": True, **more}
    own["train_ds"] = loader = loader | {"batch_size": 1, "shard_seed": 0, "shuffle": False}
    findings = check("nemo", "check", "--config", written(content))["findings"]
    code = "ctc-head-idle" if kind == "hybrid" else "ctc-zero-loss"
    listed = [
        (int(f["place"].split()[-1]) - 1, int(re.search(r"(\d+) frames", f["problem"])[1]))
        for f in findings
        if f["code"] == code
    ]

    model.setup_training_data(OmegaConf.create(loader))
    data, zero, total = model.train_dataloader(), [], 0
    for cuts in data.sampler:
        audio, samples, text, tokens = data.dataset[cuts]
        with torch.no_grad():
            scores, frames, *_ = model(input_signal=audio, input_signal_length=samples)
            if kind == "hybrid":
                scores = model.ctc_decoder(encoder_output=scores)
            loss = model.ctc_loss if kind == "hybrid" else model.loss
            value = loss(
                log_probs=scores, targets=text, input_lengths=frames, target_lengths=tokens
            )
        total += 1
        if value == 0:
            zero.append((int(Path(cuts[0].recording.sources[0].source).stem), int(frames)))
    assert 0.1 * total < len(zero) < 0.9 * total
    assert sorted(listed) == sorted(zero)


@pytest.mark.parametrize("kind", ["rnnt", "characters"])
def test_unknown_characters_are_counted_with_example_rows(speech, rows, kind):
    for number in (3, 5, 8, 13):
        rows[number]["text"] += " ɛɛ"
    rows[5]["text"] += "!"
    content = config(kind, speech / "tokenizer")
    content["model"]["train_ds"] = {"manifest_filepath": manifest(rows[:-1]), "batch_size": 1}
    findings = check("nemo", "check", "--config", written(content))["findings"]
    first, second = (f for f in findings if f["code"] == "unknown-character")
    assert "'ɛ' (LATIN SMALL LETTER OPEN E)" in first["place"]
    assert (
        "4 of the rows, such as m.json, line 4; m.json, line 6; m.json, line 9" in first["problem"]
    )
    assert "'!'" in second["place"]
