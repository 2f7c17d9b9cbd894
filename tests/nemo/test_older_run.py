"""Adopted runs on the older loader's data, beyond what the random twins draw."""

import json
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from nemo.collections.asr.models import EncDecCTCModelBPE
from omegaconf import OmegaConf
from sentencepiece import SentencePieceTrainer

from checkrail.core.report import Report
from checkrail.nemo.older.rows import Reader, RowScan
from checkrail.nemo.older.settings import Settings
from helpers import RELEASED, refused
from speech_files import counts, drops, manifest
from speech_models import QUIET, config
from speech_twins import Recorder, Stop, fitted, in_tars, numbered, numbers_in, recorded
from speech_twins import stock_config as stock


def adopted(content, **section):
    content = json.loads(json.dumps(content))
    content["model"]["train_ds"] |= {"checkrail": section, "defer_setup": True}
    return content


def plain(rows, **more):
    return {"manifest_filepath": manifest(rows), **more}


def test_the_first_batches_come_from_the_whole_set():
    content = stock(plain(numbered(range(6000))), {"limit_train_batches": 40, "max_epochs": 2})
    book = recorded(adopted(content))
    first, second = (numbers_in(book, epoch) for epoch in (0, 1))
    assert len(first) == len(second) == 160 > 10 * len(set(first) & set(second))
    assert 0.35 < np.mean(np.array(first) >= 3000) < 0.65


def test_without_a_plan_batches_hold_like_rows_and_keep_their_size():
    rows = numbered(range(100, 500), lambda number: 3.0 if number % 50 == 0 else 0.5 + number % 2)
    batches = [batch["rows"] for batch in recorded(adopted(stock(plain(rows))))["batches"]]
    assert {len({samples for _, samples, _ in rows}) for rows in batches} == {1}
    assert Counter(map(len, batches)) == {4: 100}


def test_a_plan_of_many_bins_does_not_split_a_small_set():
    plan = {
        "bucket_duration_bins": np.linspace(0.4, 1.5, 23).tolist(),
        "bucket_batch_size": [9] * 23,
    }
    book = recorded(adopted(stock(plain(numbered(range(100, 124)))), **plan))
    assert [len(batch["rows"]) for batch in book["batches"]] == [8] * 3


def test_a_duration_of_0_is_the_whole_file_or_below_the_limit_as_in_stock():
    rows = numbered(range(100, 108))
    rows[2]["duration"] = 0.0
    for limits in ({}, {"min_duration": 0.1}):
        content = stock(plain(rows, **limits))
        theirs, ours = (
            sorted(row[:2] for batch in recorded(each)["batches"] for row in batch["rows"])
            for each in (content, adopted(content))
        )
        assert (ours, len(ours)) == (theirs, 8 - len(limits))


def test_a_run_that_ended_within_an_epoch_goes_on_there_or_stays_ended():
    content = adopted(stock(plain(numbered(range(100, 180))), {"max_epochs": -1, "max_steps": 7}))
    model = fitted(content)
    model.trainer.save_checkpoint("last.ckpt")
    assert fitted(content, checkpoint="last.ckpt").log_book["batches"] == []
    content["trainer"] |= {"max_epochs": 1, "max_steps": 99}
    book = fitted(content, model.log_book, (), "last.ckpt").log_book
    assert sorted(numbers_in(book, epoch=0)) == list(range(100, 180))


def test_rows_beyond_a_plan_are_trained_on_in_smaller_batches():
    rows = numbered(range(100, 200), lambda number: 0.5 if number < 170 else 1.0)
    plan = {"bucket_duration_bins": [[0.5, 3]], "bucket_batch_size": [40]}
    book = recorded(adopted(stock(plain(rows)), **plan))
    assert sorted(len(batch["rows"]) for batch in book["batches"]) == [10, 10, 10, 35, 35]


@pytest.mark.parametrize(
    ("keys", "share"),
    [
        ({"concat_sampling_technique": "random", "concat_sampling_probabilities": [0.7, 0.3]}, 0.7),
        ({"concat_sampling_technique": "temperature", "concat_sampling_temperature": 2}, 0.25),
        ({"concat_sampling_technique": "round-robin", "concat_sampling_scale": 2}, 0.5),
    ],
)
def test_concat_draws_as_many_rows_in_stocks_shares(keys, share):
    paths = [manifest(numbered(range(40)), "a.json"), manifest(numbered(range(40, 400)), "b.json")]
    content = stock({"manifest_filepath": paths, "is_concat": True, **keys})
    theirs, ours = (np.array(numbers_in(recorded(each))) for each in (content, adopted(content)))
    assert len(ours) == len(theirs)
    assert np.mean(theirs < 40) == pytest.approx(share, abs=0.07)
    assert np.mean(ours < 40) == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize("workers", [0, 2])
def test_stocks_tarred_buckets_keep_their_weights_and_their_steps(workers):
    short, long = (
        in_tars(numbered(range(first, first + 48), lambda _, s=seconds: s), name)
        for name, first, seconds in (("short", 100, 0.5), ("long", 200, 1.0))
    )
    paths = ("manifest_filepath", "tarred_audio_filepaths")
    loader = {key: [[short[key]], [long[key]]] for key in paths} | {"is_tarred": True}
    loader |= {"batch_size": 1, "bucketing_batch_size": 4, "bucketing_weights": [2, 1]}
    content = stock(loader, {"val_check_interval": 6})
    theirs = recorded(content)
    content["model"]["train_ds"]["num_workers"] = workers
    ours = recorded(adopted(content))
    assert Counter(numbers_in(ours)) == Counter(numbers_in(theirs))
    assert len(ours["validations"]) == len(theirs["validations"]) == 2


def test_a_tar_that_is_cut_short_is_refused_and_rows_in_no_tar_are_listed():
    loader = in_tars(numbered(range(100, 140)), "a")
    with open("a.json", "a") as file:
        file.write(json.dumps({"audio_filepath": "gone.wav", "duration": 1, "text": "1"}))
    assert len(numbers_in(recorded(adopted(stock(loader))))) == 40
    assert [(drop["reason"], drop["name"]) for drop in drops()] == [
        ("missing-from-tar", "gone.wav")
    ]
    Path("a_audio_1.tar").write_bytes(Path("a_audio_1.tar").read_bytes()[:100_000])
    with refused("read-failed", "a_audio_1.tar", "cut short"):
        recorded(adopted(stock(loader)))


def test_every_field_of_a_row_gives_stocks_audio_and_tokens(speech, rows):
    options = {"bos_id": 1, "eos_id": 2, "pad_id": 3, "model_type": "char", "minloglevel": 2}
    Path("framed").mkdir()
    texts = [row["text"] for row in rows]
    SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix="framed/tokenizer", **options
    )
    Path("framed/vocab.txt").write_text("a")
    Path("said.txt").write_text("north go\n")
    soundfile.write("stereo.wav", np.random.default_rng(0).normal(0, 0.1, (9000, 2)), 8000)
    audio = {key: rows[7][key] for key in ("audio_filepath", "duration")}
    rows = [
        audio | {"text_filepath": "said.txt"},
        audio | {"normalized_text": "go"},
        audio | {"token_labels": [5, 6]},
        audio | {"text": "", "duration": 1.0},
        audio | {"text": "go", "offset": 0.5, "duration": 0.75},
        {"audio_filepath": "stereo.wav", "duration": 1.125, "text": "go"},
    ]

    class Model(EncDecCTCModelBPE):
        def training_step(self, batch, number):
            for audio, samples, tokens, count in zip(*batch, strict=True):
                assert set(tokens[count:].tolist()) <= {3}
                seen.append((tokens[:count].tolist(), audio[:samples].tolist()))

    found = []
    for change in (dict, adopted):
        content, seen = config("ctc", Path("framed").absolute()), []
        loader = {
            "batch_size": 6,
            "sample_rate": 16000,
            "channel_selector": "average",
            "shuffle": False,
        }
        content["model"]["train_ds"] = plain(rows, num_buckets=1, **loader)
        trainer = Trainer(max_epochs=1, **QUIET)
        trainer.fit(Model(OmegaConf.create(change(content)["model"]), trainer))
        found.append(sorted(seen))
    assert found[0] == found[1]
    assert {(1, 2), (1, 5, 6, 2)} <= {tuple(tokens) for tokens, _ in found[1]}


def damaged(suffix, where):
    rows = numbered(range(100, 120), lambda _: 2.0)
    soundfile.write(
        path := Path(f"bad{suffix}"), soundfile.read(rows[3]["audio_filepath"])[0], 16000
    )
    data = path.read_bytes()
    half = len(data) // 2
    path.write_bytes(data[:half] if where == "end" else data[:9000] + bytes(5000) + data[14000:])
    rows[3]["audio_filepath"] = str(path)
    return rows


@pytest.mark.parametrize("lhotse", [False, True])
@pytest.mark.parametrize(
    "damage", [(".flac", "end"), (".flac", "middle"), (".wav", "end")], ids=str
)
def test_damaged_audio_is_an_error_or_is_counted(damage, lhotse):
    def content(**own):
        loader = plain(damaged(*damage), batch_size=5)
        if not lhotse:
            return adopted(stock(loader), **own)
        return stock(
            loader | {"use_lhotse": True, "input_cfg": [{"type": "checkrail_2d_filter"} | own]}
        )

    with pytest.raises(ValueError, match=r"m.json, line 4: The audio 'bad.*cannot be read"):
        recorded(content())
    assert set(numbers_in(recorded(content(skip_bad=True, report_dir="second")))) == set(
        range(100, 120)
    ) - {103}
    assert counts("second") == {"m.json": {"kept": 19, "unreadable-audio": 1}}


def test_stereo_is_refused_before_the_first_step():
    soundfile.write("stereo.wav", np.zeros((8000, 2)), 16000)
    rows = [*numbered(range(9)), {"audio_filepath": "stereo.wav", "duration": 0.5, "text": "1"}]
    with refused("multi-channel", "m.json, line 10"):
        recorded(adopted(stock(plain(rows))))


@pytest.mark.parametrize("moment", ["epoch", "validation"])
def test_a_stock_checkpoint_resumes_at_its_place_in_the_schedule(moment):
    content = stock(plain(numbered(range(100, 180))), {"max_epochs": 2, "val_check_interval": 0.5})
    whole = recorded(content)
    fitted(content, callbacks=[stop := Stop(moment, 1)])
    done = len(stop.log_book["batches"])
    rest = fitted(adopted(content), checkpoint="stopped.ckpt").log_book
    assert abs(len(numbers_in(rest)) - (160 - 4 * done)) < 10
    assert rest["batches"][0]["rate"] == whole["batches"][done]["rate"]


def test_a_checkpoint_of_format_1_resumes_with_the_rows_that_are_left():
    content = adopted(stock(plain(numbered(range(100, 180))), {"val_check_interval": 0.5}))
    fitted(content, callbacks=[stop := Stop("validation", 1)])
    checkpoint = torch.load("stopped.ckpt", weights_only=False)
    released = json.loads((RELEASED / "nemo/checkpoint_state.json").read_text())
    assert checkpoint["callbacks"]["CheckrailRun"].keys() == released.keys()
    checkpoint["callbacks"]["CheckrailRun"] = released | {
        "batches": checkpoint["callbacks"]["CheckrailRun"]["batches"]
    }
    torch.save(checkpoint, "stopped.ckpt")
    book = fitted(content, stop.log_book, (), "stopped.ckpt").log_book
    assert sorted(numbers_in(book)) == list(range(100, 180))


def test_the_trainer_and_the_model_are_left_as_stocks_and_fit_again():
    trainer = {"max_epochs": 1, "val_check_interval": 0.5, "limit_train_batches": 0.9}
    content = stock(plain(numbered(range(100, 180))), trainer)
    model = fitted(adopted(content))
    trainer = model.trainer
    assert (trainer.max_steps, trainer.val_check_interval, trainer.limit_train_batches) == (
        -1,
        0.5,
        0.9,
    )
    assert model.cfg.train_ds == content["model"]["train_ds"]
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model)
    assert [len(numbers_in(model.log_book, epoch)) for epoch in (0, 1)] == [72, 72]


def test_a_loader_that_is_given_to_fit_is_left_alone():
    content = stock(plain(numbered(range(100, 120))))
    own = Recorder(OmegaConf.create(stock(plain(numbered(range(8))))["model"])).train_dataloader()
    trainer = Trainer(**content["trainer"])
    model = Recorder(OmegaConf.create(adopted(content)["model"]), trainer)
    model.log_book = {"batches": [], "validations": []}
    trainer.fit(model, own)
    assert [len(batch["rows"]) for batch in model.log_book["batches"]] == [4, 4]


def test_what_only_the_run_can_show_is_refused_at_its_start():
    content = adopted(stock(plain(numbered(range(40)))))
    with refused("steps-kept", "every_n_train_steps"):
        saving = ModelCheckpoint(monitor="val_wer", every_n_train_steps=5)
        fitted(
            content | {"trainer": content["trainer"] | {"enable_checkpointing": True}},
            None,
            [saving],
        )

    class Fork(Recorder):
        def _setup_dataloader_from_config(self, config):
            return torch.utils.data.DataLoader([0])

    with refused("model-unknown", "Fork"):
        Trainer(**content["trainer"]).fit(Fork(OmegaConf.create(content["model"])))


def test_a_row_takes_a_few_dozen_bytes(tmp_path):
    def held(count):
        row = {"audio_filepath": "some/long/path/to/a.wav", "duration": 9.5}
        loader = plain([row | {"text": "north " * 30}] * count, batch_size=4)
        reader = Reader(lambda row: list(range(60)), float)
        scan = RowScan(Settings.of(loader, "train_ds"), reader, Report(), print)
        tracemalloc.start()
        rows = scan.run(tmp_path, open_audio=False)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert len(rows.kept) == count
        return size

    assert (held(12_000) - held(2000)) / 10_000 < 40
