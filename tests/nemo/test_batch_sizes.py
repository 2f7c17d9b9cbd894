"""Measured batch sizes, beside real steps of Lightning's own loop."""

from pathlib import Path

import pytest
import yaml

from checkrail.nemo.buckets import measured
from checkrail.nemo.model import building
from checkrail.nemo.model.step import with_training_step
from helpers import check, cli
from speech_files import manifest
from speech_models import built, config, real_peak, written

BINS = [[0.6, 3], [1.5, 6]]


def sized(model, *more, bins=BINS, memory="48MiB"):
    plan = written({"bucket_duration_bins": bins}, "bins.yaml")
    return check("nemo", "batch-sizes", model, "--bins", plan, "--memory", memory, *more)


def sizes(*arguments, **options):
    result = sized(*arguments, **options)
    assert not result["errors"], result["findings"]
    return result["summary"]["bucket_batch_size"]


@pytest.mark.parametrize(
    ("kind", "precision"),
    [*((kind, 32) for kind in ("ctc", "rnnt", "fused", "attention")), ("ctc", "bf16-mixed")],
)
@pytest.mark.slow
def test_a_real_step_fills_the_memory_less_the_margin(speech, kind, precision):
    content = config(kind, speech / "tokenizer")
    content["trainer"]["precision"] = precision
    for size, caps in zip(sizes(written(content)), BINS, strict=True):
        assert size >= 10
        assert 0.85 <= real_peak(kind, content, size, *caps) / (0.9 * 48 * 2**20) <= 1


@pytest.mark.parametrize("kind", ["tdt", "hybrid", "characters"])
@pytest.mark.slow
def test_other_models_are_measured_alike_from_a_config_and_a_nemo_file(speech, kind):
    content = config(kind, speech / "tokenizer")
    built(kind, content).save_to("model.nemo")
    short, long = sizes(written(content))
    assert short > 2 * long > 10
    assert sizes("model.nemo", "trainer.devices=1") == [short, long]


def test_what_stays_in_memory_is_counted(speech):
    content = config("ctc", speech / "tokenizer")
    weights = 4 * sum(parameter.numel() for parameter in built("ctc", content).parameters())
    held = sized(written(content), "trainer.devices=8")["summary"]["bytes"]
    assert held["gradients"] == held["DDP's buffers"] == weights < held["parameters"]
    assert held["optimiser state"] == pytest.approx(2 * weights, rel=0.01)
    view = "+trainer.strategy={gradient_as_bucket_view:true}"
    held = sized("model.yaml", "trainer.devices=8", view, "model.optim.name=sgd")["summary"][
        "bytes"
    ]
    assert (held["optimiser state"], "DDP's buffers" in held) == (0, False)


@pytest.mark.slow
def test_a_peak_does_not_depend_on_what_earlier_steps_left_behind(speech):
    def work(step):
        step.warm_up(2, 9)
        return {tuple(step.peaks(size, 2, 9)) for _ in range(12) for size in (16, 2)}

    model = building.from_config(config("attention", speech / "tokenizer")["model"])
    assert len(with_training_step(model, {"name": "sgd"}, 32, work)) == 2


def test_a_fine_tuning_config_measures_the_pretrained_model(speech):
    content = config("ctc", speech / "tokenizer")
    built("ctc", content).save_to("base.nemo")
    tuning = {"tokenizer": {"update_tokenizer": False, "dir": None}, "optim": {"name": "adamw"}}
    written(content | {"init_from_nemo_model": "base.nemo", "model": tuning}, "tune.yaml")
    assert sizes("tune.yaml") == sizes(written(content))


@pytest.mark.parametrize("kind", ["rnnt", "fused"])
@pytest.mark.slow
def test_interpolated_and_confirmed_sizes_are_close_to_solved_ones(speech, kind):
    shapes = [(seconds, rate * seconds) for seconds in (1, 2, 3, 5, 8, 12) for rate in (2, 4, 9)]

    def work(step):
        step.warm_up(*shapes[-1])
        solved = measured.batch_sizes(step, shapes, 3e8)[0]
        step.is_slow = True
        interpolated = measured.batch_sizes(step, shapes, 3e8)
        # As on a GPU, where a real step has the last word.
        step.on_gpu = True
        confirmed = measured.batch_sizes(step, shapes[::8], 3e8)[0]
        peaks = [max(step.peaks(n, *s)) for n, s in zip(confirmed, shapes[::8], strict=True)]
        return solved, *interpolated, peaks

    model = building.from_config(config(kind, speech / "tokenizer")["model"])
    solved, interpolated, count, peaks = with_training_step(model, {"name": "sgd"}, 32, work)
    assert count == 8
    for exact, guessed in zip(solved, interpolated, strict=True):
        assert 0.94 * exact - 1 <= guessed <= exact
    assert 0.8 * 3e8 < min(peaks) <= max(peaks) <= 3e8


@pytest.mark.slow
def test_a_fused_joints_short_last_part_is_not_counted_as_whole(speech):
    shape, wanted = (4, 60), [7, 10, 15, 26, 9]

    def work(step):
        step.warm_up(*shape)
        rooms = [1.005 * max(step.peaks(size, *shape)) for size in wanted]
        return [measured.batch_sizes(step, [shape], room)[0][0] for room in rooms]

    model = building.from_config(config("fused", speech / "tokenizer")["model"])
    *exact, with_one_left_over = with_training_step(model, {"name": "sgd"}, 32, work)
    assert exact == wanted[:-1]
    assert with_one_left_over in (8, 9)


def test_the_plan_goes_through_adopt_into_stock_nemo(speech, rows, loader):
    content = config("ctc", speech / "tokenizer")
    content["model"]["train_ds"] = {"manifest_filepath": manifest(rows[:-1]), "batch_size": 2}
    path, method = written(content), "--method=equal-occupancy"
    cli("nemo", "estimate", "--config", path, method, "--buckets=4", "-o", "bins.yaml")
    before = yaml.safe_load(Path("bins.yaml").read_text())
    printed = cli(
        "nemo", "batch-sizes", path, "--bins=bins.yaml", "--memory=0.03 GB", "-oplan.yaml"
    )
    assert "unmeasured" in printed.stdout
    plan = yaml.safe_load(Path("plan.yaml").read_text())
    assert plan | {"bucket_batch_size": 0} == before | {"bucket_batch_size": 0} != plan != before
    batches = list(loader("m.json", None, **plan))
    assert (sum(map(len, batches)), max(map(len, batches)) > 2) == (39, True)
    cli("nemo", "adopt", path, "--bins", "plan.yaml", "-o", "new.yaml")
    adopted = yaml.safe_load(Path("new.yaml").read_text())["model"]["train_ds"]["checkrail"]
    assert adopted | {"max_tps": plan["max_tps"]} == plan | {"skip_bad": False}


def test_adopt_measures_as_the_other_commands_do_together(speech, rows):
    content = config("ctc", speech / "tokenizer")
    content["model"]["train_ds"] = {"manifest_filepath": manifest(rows[:-1]), "batch_size": 2}
    path = written(content)
    result = cli(
        "nemo", "adopt", path, "+model.train_ds.num_buckets=3", "--memory=40MiB", "-oa.yaml"
    )
    assert "Sizes for 40 MiB" in result.stdout
    section = yaml.safe_load(Path("a.yaml").read_text())["model"]["train_ds"]["checkrail"]
    assert section["measured_for_bytes"] == 40 * 2**20
    bins = section["bucket_duration_bins"]
    assert sizes(path, bins=bins, memory="40MiB") == section["bucket_batch_size"]
    assert sizes(path, bins=[*bins, [600, 9000]], memory="40MiB") == [
        *sizes(path, bins=bins, memory="40MiB"),
        1,
    ]


def test_sizes_for_a_larger_card_are_extrapolated_and_cufft_counts_as_memory(speech):
    model = building.from_config(config("ctc", speech / "tokenizer")["model"])

    def as_on_a_small_card(module, arguments, options):
        if len(options["input_signal"]) > 20:
            raise RuntimeError("cuFFT error: CUFFT_INTERNAL_ERROR")

    def work(step):
        step.warm_up(4, 9)
        expected = measured.batch_sizes(step, [(4, 9)], 3e8)[0]
        model.preprocessor.register_forward_pre_hook(as_on_a_small_card, with_kwargs=True)
        step.on_gpu = True
        found = (measured.batch_sizes(step, [(4, 9)], 3e8, fits_here=x)[0] for x in (True, False))
        return expected, *found

    expected, confirmed, extrapolated = with_training_step(model, {"name": "sgd"}, 32, work)
    assert (confirmed, extrapolated) == ([20], expected)
    assert expected[0] > 40


def test_a_bin_may_allow_more_tokens_than_the_decoder_has_positions(speech):
    path = written(config("attention", speech / "tokenizer"))
    result = sized(path, "-oplan.yaml", bins=[[1, 513], [1, 900]], memory="200MiB")
    assert yaml.safe_load(Path("plan.yaml").read_text())["bucket_duration_bins"] == [[1, 513]] * 2
    most, beyond = result["summary"]["bucket_batch_size"]
    assert most == beyond > 1
    warned = [each["place"] for each in result["findings"] if each["code"] == "bin-past-decoder"]
    assert warned == ["the bin [1.0, 900]"]


def test_1d_bins_state_their_token_rate(speech):
    path = written(config("rnnt", speech / "tokenizer"))
    assumed = sized(path, bins=[1, 2])
    assert "bins-1d" in assumed["counts"]
    faster = sizes(path, "+model.train_ds.max_tps=30", bins=[1, 2])
    assert faster[0] < assumed["summary"]["bucket_batch_size"][0]


def test_refusals_name_their_cure_and_overwrite_nothing(speech):
    path = written(config("attention", speech / "tokenizer"))
    Path("broken.nemo").write_text("no archive")
    for arguments, options, words in [
        ([path], {"memory": "1MiB"}, "cannot hold the model"),
        ([path], {"bins": [[1, 5], [30, 9]], "memory": "20MiB"}, "one row of the bin [30.0, 9]"),
        ([path], {"bins": [[1, 600]]}, "the bin [1.0, 600]"),
        ([path], {"bins": None}, "has no bucket_duration_bins"),
        ([path, "model.encoder.n_heads=7"], {}, "model-failed"),
        (["broken.nemo"], {}, "no whole tar archive"),
        (["bins.yaml"], {}, "has no model"),
    ]:
        assert words in str(sized(*arguments, **options)["findings"]), words
    command, before = ["nemo", "batch-sizes", path, "--bins", "bins.yaml"], Path(path).read_text()
    assert "no GPU" in cli(*command).stdout
    assert "such as 40GiB" in cli(*command, "--memory=40").stderr
    assert "output-taken" in cli(*command, "--memory=1GiB", "--output", path).stdout
    assert Path(path).read_text() == before


@pytest.mark.slow
def test_canary_is_measured_before_its_special_tokens_are_built(speech, rows):
    content = config("attention", speech / "tokenizer")
    content["model"]["tokenizer"]["langs"]["spl_tokens"]["dir"] = None
    content["spl_tokens"] = {"model_dir": "unbuilt", "tokens": ["transcribe", "en"]}
    slots = {"source_lang": "en", "target_lang": "en", "taskname": "asr", "pnc": "no", "lang": "en"}
    loader = {"use_lhotse": True, "batch_size": 2, "num_buckets": 2}
    content["model"]["train_ds"] = loader | {
        "manifest_filepath": manifest(r | slots for r in rows[:-1])
    }
    assert cli("nemo", "adopt", written(content), "--memory=60MiB", "-oa.yaml").exit_code == 0
    tokenizer = yaml.safe_load(Path("a.yaml").read_text())["model"]["tokenizer"]
    assert tokenizer == content["model"]["tokenizer"]
