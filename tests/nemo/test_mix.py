"""`estimate --config` beside NeMo's sampler, and the tokenizers that it takes."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import yaml
from lhotse import CutSet
from nemo.collections.common.data.lhotse import get_lhotse_dataloader_from_config
from nemo.collections.common.data.lhotse.nemo_adapters import LazyNeMoIterator
from nemo.collections.common.parts.preprocessing.parsers import make_parser
from nemo.collections.common.tokenizers import AutoTokenizer, SentencePieceTokenizer
from omegaconf import OmegaConf
from tokenizers import BertWordPieceTokenizer
from transformers import BertTokenizerFast

import checkrail
from checkrail.core.report import Report
from checkrail.nemo.data.corpus import Corpus
from checkrail.nemo.data.nemo_version import nemo_is_at_least
from checkrail.nemo.data.tokens import model_files
from helpers import check, cli
from sample_data import WORDS
from speech_files import manifest, tarred
from speech_models import built, config, written

SMALL = {"shard_seed": 0, "concurrent_bucketing": False, "bucket_buffer_size": 2000}


def corpus(name, count, seconds, rate):
    """Rows that NeMo takes on trust, so that they need no audio."""
    rng = np.random.default_rng(count)
    durations = (0.5 + rng.gamma(3, seconds / 3, count)).round(2).tolist()
    rows = [
        {"audio_filepath": f"{name}{n}.wav", "duration": length, "sampling_rate": 16000}
        | {"text": " ".join(rng.choice(WORDS, 1 + rng.poisson(rate * length)))}
        for n, length in enumerate(durations)
    ]
    return {"type": "nemo", "manifest_filepath": manifest(rows, f"{name}.json")}


@pytest.fixture
def english(speech):
    return SentencePieceTokenizer(str(speech / "tokenizer/tokenizer.model"))


def estimated(speech, settings, *more):
    path, tokenizer = written(settings, "data.yaml"), f"--tokenizer={speech}/tokenizer"
    result = check("nemo", "estimate", "--config", path, tokenizer, "-o", "plan.yaml", *more)
    assert not result["errors"], result["findings"]
    return result["summary"], yaml.safe_load(Path("plan.yaml").read_text())


def drawn(settings, tokenizer, batches):
    settings = settings | SMALL | {"use_bucketing": "bucket_duration_bins" in settings}
    loader = get_lhotse_dataloader_from_config(settings, 0, 1, {}, tokenizer)
    return list(islice(getattr(loader.dataset, "sampler", loader.sampler), batches))


def padding(lengths):
    arrays = list(map(np.array, lengths))
    return 1 - sum(a.sum(0) for a in arrays) / sum(a.max(0) * len(a) for a in arrays)


@pytest.mark.slow
def test_the_forecast_is_of_the_mix_as_it_is_sampled(speech, english):
    sources = [corpus("a", 300, 3, 2) | {"weight": 9}, corpus("b", 3000, 10, 4) | {"weight": 1}]
    settings = {"input_cfg": sources, "max_duration": 20, "perturb_speed": True, "shuffle": True}
    summary, plan = estimated(speech, settings, "--buckets=12", "--budget=100")
    batches = drawn(settings | plan, english, 3000)
    found = padding([(c.duration, len(c.supervisions[0].tokens)) for c in cuts] for cuts in batches)
    expected = [summary["least-padding"][f"{axis}_padding"] for axis in ("audio", "token")]
    np.testing.assert_allclose(found, expected, rtol=0.1)
    assert plan["bucket_duration_bins"][-1][0] == 20


def test_shares_follow_groups_lists_and_temperatures(speech, rows, english):
    a, b, c = (corpus(name, 50 + n, 3, 2) for n, name in enumerate("abc"))
    group = {"type": "group", "input_cfg": written([a, b], "inner.yaml"), "weight": 4}
    settings = {"input_cfg": [group, c | {"weight": 1}]}
    if nemo_is_at_least(3, 0):
        settings["reweight_temperature"] = 0.5
    else:
        group["input_cfg"] = [a, b]
    summary, plan = estimated(speech, settings, "--buckets=1", "--budget=900")
    names = Counter(
        Path(c.id).name[0] for cuts in drawn(settings | plan, english, 100) for c in cuts
    )
    shares = [names[name] / names.total() for name in "abc"]
    assert [source["share"] for source in summary["sources"]] == pytest.approx(shares, abs=0.03)
    for listed, expected in [
        ([["a.json", 1], ["b.json", 3]], 0.25),
        (["a.json", "b.json"], 50 / 101),
    ]:
        summary, _ = estimated(speech, {"manifest_filepath": listed})
        assert summary["sources"][0]["share"] == pytest.approx(expected)


def test_a_rare_source_of_fast_speech_is_no_outlier(speech):
    sources = [corpus("a", 2000, 5, 2) | {"weight": 999}, corpus("b", 500, 5, 12) | {"weight": 1}]
    summary, _ = estimated(speech, sources)
    assert max(source["dropped"] for source in summary["sources"]) < 0.01


def test_tars_cuts_and_shar_give_the_manifests_bins(speech, rows):
    cuts = CutSet(LazyNeMoIterator(manifest(rows)))
    cuts.to_file("cuts.jsonl.gz")
    Path("shar").mkdir()
    cuts.to_shar("shar", {"recording": "wav"}, shard_size=15)
    sources = [
        {"type": "nemo", "manifest_filepath": "m.json"},
        tarred(rows),
        {"type": "lhotse", "cuts_path": "cuts.jsonl.gz"},
        {"type": "lhotse_shar", "shar_path": "shar"},
    ]
    plans = [estimated(speech, [source], "--buckets=4")[1] for source in sources]
    plain = check("nemo", "estimate", "m.json", f"--tokenizer={speech}/tokenizer", "--buckets=4")
    assert plans == [{key: plain["summary"][key] for key in plans[0]}] * 4


def test_text_and_speech_together_get_bins_in_tokens(speech, rows, english):
    rng = np.random.default_rng(0)
    for name in ("from.txt", "to.txt"):
        lines = (" ".join(rng.choice(WORDS, rng.integers(1, 60))) for _ in range(400))
        Path(name).write_text("\n".join(lines) + "\n")
    pairs = {"type": "txt_pair", "source_paths": "from.txt", "target_paths": "to.txt"}
    settings = {"input_cfg": [pairs], "use_multimodal_sampling": True, "prompt_format": "llama2"}
    settings |= {"token_equivalent_duration": 0.08, "max_tokens": 100, "shuffle": True}
    summary, plan = estimated(speech, settings, "--buckets=8", "--budget=90")
    batches = drawn(settings | plan, english, 300)
    found = padding([(each.input_length, each.output_length) for each in b] for b in batches)
    expected = [summary["least-padding"][f"{axis}_padding"] for axis in ("audio", "token")]
    np.testing.assert_allclose(found, expected, rtol=0.1)
    del settings["prompt_format"]
    settings["input_cfg"] = [{"type": "nemo", "manifest_filepath": manifest(rows[:-1])}]
    _, plan = estimated(speech, settings)
    assert sum(map(len, drawn(settings | plan, english, 999))) == 39
    assert plan["bucket_duration_bins"][-1][0] > 30


def test_each_part_of_a_multi_config_gets_its_plan(speech):
    parts = {name: {"input_cfg": [corpus(name, 99, s, 2)]} for name, s in [("a", 2), ("b", 9)]}
    _, plan = estimated(speech, {"multi_config": True, **parts})
    assert plan["a"]["bucket_duration_bins"][-1] < plan["b"]["bucket_duration_bins"][-1]


def test_an_output_that_is_no_plan_is_kept(speech, rows):
    path = written({"manifest_filepath": manifest(rows)})
    for output in (path, "m.json"):
        before = Path(output).read_text()
        assert cli("nemo", "estimate", "--config", path, "-o", output).exit_code == 1
        assert Path(output).read_text() == before
    assert "Give --tokenizer" in cli("nemo", "estimate", "--config", path).stdout


@pytest.mark.parametrize("seed", range(12))
def test_bins_never_pad_more_than_nemos(speech, seed):
    rng = np.random.default_rng(seed)
    source = corpus("a", int(rng.choice([3, 12, 47, 200])), 5, 2)["manifest_filepath"]
    with open(source, "a") as file:
        json.dump({"audio_filepath": "x.wav", "duration": 40, "text": " ".join(WORDS * 9)}, file)
    buckets = f"--buckets={rng.choice([1, 7, 30, 60])}"
    summary = check("nemo", "estimate", source, f"--tokenizer={speech}/tokenizer", buckets)[
        "summary"
    ]
    ours, nemos = (
        summary[method]["audio_padding"] + summary[method]["token_padding"]
        for method in ("least-padding", "equal-occupancy")
    )
    assert ours <= nemos + 1e-9
    assert len(summary["bucket_duration_bins"]) <= int(buckets.partition("=")[2])


@pytest.mark.parametrize(("weight", "side"), [(1, "audio_padding"), (0, "token_padding")])
def test_bins_are_compared_with_nemos_by_the_weight_that_was_asked_for(speech, weight, side):
    summary, _ = estimated(speech, [corpus("a", 2000, 5, 2)], f"--audio-weight={weight}")
    assert summary["least-padding"][side] < 0.8 * summary["equal-occupancy"][side]


@pytest.mark.parametrize(("kind", "weight"), [("ctc", 1), ("hybrid", 0.8), ("rnnt", 0.8)])
def test_only_a_ctc_models_bins_weigh_audio_alone(speech, kind, weight):
    content, source = config(kind, speech / "tokenizer"), corpus("a", 1000, 5, 2)
    content["model"]["train_ds"] = {"input_cfg": [source], "use_lhotse": True, "batch_size": 8}
    expected = estimated(speech, [source], f"--audio-weight={weight}")[1]["bucket_duration_bins"]
    assert estimated(speech, content, "--audio-weight=0.2")[1]["bucket_duration_bins"] != expected
    summary, _ = estimated(speech, content)
    assert (summary["audio_weight"], summary["bucket_duration_bins"]) == (weight, expected)


@pytest.mark.parametrize("longest", [21, 30, 600])
def test_the_bins_reach_max_duration_and_a_generous_one_changes_no_other(speech, longest):
    source = corpus("a", 1000, 3, 2)
    _, usual = estimated(speech, [source])
    _, plan = estimated(speech, {"input_cfg": [source], "max_duration": longest})
    assert usual["bucket_duration_bins"][-1][0] < 19
    assert {key: values[:-1] for key, values in plan.items()} == usual
    seconds, tokens = plan["bucket_duration_bins"][-1]
    assert (seconds, tokens > 2 * longest) == (longest, True)


def total_tokens(tokenizer, path="m.json"):
    lengths = Corpus((path,), model_files(tokenizer)).lengths(Report())
    return lengths.tokens @ lengths.rows


def test_hugging_face_and_wordpiece_tokenizers_count_as_in_nemo(rows):
    texts = [row["text"] for row in rows]
    manifest([*rows, rows[0] | {"text": "Ünknown, NORTH!"}])
    trained = BertWordPieceTokenizer(lowercase=False)
    trained.train_from_iterator(texts, vocab_size=45, show_progress=False)
    trained.save_model(".")
    BertTokenizerFast("vocab.txt", do_lower_case=False).save_pretrained("hub")
    nemos = AutoTokenizer("hub")
    expected = sum(len(nemos.text_to_ids(text)) for text in [*texts, "Ünknown, NORTH!"])
    assert expected > 2 * sum(len(text.split()) for text in texts)
    assert [total_tokens(given) for given in ("hub", "hub/tokenizer.json", "vocab.txt")] == [
        expected
    ] * 3


@pytest.mark.parametrize("kind", ["ctc", "attention", "characters"])
def test_a_nemo_file_gives_its_tokenizer_to_the_command_and_the_resolver(speech, rows, kind):
    slots = {"source_lang": "en", "target_lang": "en", "taskname": "asr", "pnc": "no", "lang": "en"}
    path, content = manifest([row | slots for row in rows[:-1]]), config(kind, speech / "tokenizer")
    built(kind, content).save_to("base.nemo")
    stated = {
        "ctc": [f"--tokenizer={speech}/tokenizer"],
        "attention": [
            *(f"--tokenizer=spl_tokens={speech}/special", f"--tokenizer=en={speech}/tokenizer"),
            "--prompt-format=canary",
        ],
        "characters": [f"--tokenizer={written(content)}"],
    }[kind]
    from_file, expected = (
        check("nemo", "estimate", path, "--buckets=4", *given)["summary"]["bucket_duration_bins"]
        for given in (["--tokenizer=base.nemo"], stated)
    )
    checkrail.register("nemo")
    assert from_file == expected
    tuning = {"tokenizer": {"update_tokenizer": False}, "train_ds": {"manifest_filepath": path}}
    written({"init_from_nemo_model": "base.nemo", "model": tuning}, "tune.yaml")
    tuned = "nemo", "estimate", "--config=tune.yaml", "--buckets=4"
    assert check(*tuned)["summary"]["audio_weight"] == (0.9 if kind == "attention" else 1)
    bins = check(*tuned, "--audio-weight=0.5")["summary"]["bucket_duration_bins"]
    assert bins == OmegaConf.create({"b": "${checkrail.bins:m.json,base.nemo,4}"}).b
    if kind == "characters":
        assert all(isinstance(edge, float) for edge in bins)
    else:
        assert bins == expected


def test_labels_count_as_in_nemo_whose_character_models_take_no_2d_bins(speech, rows):
    content = config("characters", None)
    labels, path = content["model"]["labels"], manifest([*rows, rows[0] | {"text": "É a"}])
    parser = make_parser(labels, "en", do_normalize=False)
    assert total_tokens(labels) == sum(len(parser(row["text"])) for row in rows) + 2
    plan = {"bucket_duration_bins": [[3, 900]], "bucket_batch_size": [4], "use_lhotse": True}
    model = built("characters", content)
    model.setup_training_data(OmegaConf.create(plan | SMALL | {"manifest_filepath": path}))
    with pytest.raises(AssertionError, match="untokenized"):
        next(iter(model.train_dataloader()))
