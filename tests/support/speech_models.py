"""Configs of small CTC, transducer and attention models, and the memory of a real step."""

import gc
import json
import tempfile
from pathlib import Path

import torch
import yaml
from lightning.pytorch import Trainer
from nemo.collections.asr import models
from nemo.collections.asr.data.audio_to_text_lhotse_prompted import PromptedAudioToTextMiniBatch
from nemo.collections.common.tokenizers import CanaryTokenizer
from omegaconf import OmegaConf

import launch

ASR = "nemo.collections.asr"
QUIET = {"accelerator": "cpu", "devices": 1, "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


def config(kind, tokenizer, **encoder):
    """`kind` is ctc, characters, rnnt, fused, tdt, hybrid or attention."""
    model = yaml.safe_load(Path(launch.shipped("checkrail_ctc_tiny.yaml")).read_text())["model"]
    del model["train_ds"], model["optim"]["sched"]
    model["encoder"] |= encoder
    width = model["decoder"]["feat_in"] = model["encoder"]["d_model"]
    model["tokenizer"]["dir"], model["sample_rate"] = str(tokenizer), 16000
    if kind == "characters":
        del model["tokenizer"]
        model["labels"] = model["decoder"]["vocabulary"] = list(" abcdefghijklmnopqrstuvwxyz")
    elif kind == "attention":
        model |= _attention(model.pop("tokenizer"), width)
        del model["decoder"]
    elif kind != "ctc":
        model |= {"aux_ctc": {"decoder": model["decoder"]}} if kind == "hybrid" else {}
        model |= _transducer(kind, width)
    return {"model": model, "trainer": {"devices": 1}}


def _transducer(kind, width):
    joint = {"_target_": f"{ASR}.modules.RNNTJoint"}
    joint["jointnet"] = {"joint_hidden": 48, "activation": "relu", "dropout": 0.1}
    parts = {
        "model_defaults": {"enc_hidden": width, "pred_hidden": 32},
        "decoder": {
            "_target_": f"{ASR}.modules.RNNTDecoder",
            "prednet": {"pred_hidden": 32, "pred_rnn_layers": 1},
        },
        "joint": joint,
        "decoding": {"strategy": "greedy_batch", "greedy": {"max_symbols": 5}},
    }
    if kind != "rnnt":
        joint |= {"fuse_loss_wer": True, "fused_batch_size": 8}
    if kind == "tdt":
        joint["num_extra_outputs"] = 3
        parts["loss"] = {"loss_name": "tdt", "tdt_kwargs": {"durations": [0, 1, 2]}}
        parts["decoding"] |= {"model_type": "tdt", "durations": [0, 1, 2]}
    return parts


def _attention(tokenizer, width):
    special = Path(tokenizer["dir"]).with_name("special")
    if not special.exists():
        CanaryTokenizer.build_special_tokenizer(["transcribe", "en"], special)
    layers = {"hidden_size": width, "inner_size": 4 * width, "num_layers": 1}
    return {
        "prompt_format": "canary",
        "restore_timestamps_model": False,
        "model_defaults": dict.fromkeys(
            ["asr_enc_hidden", "lm_enc_hidden", "lm_dec_hidden"], width
        ),
        "tokenizer": {
            "type": "agg",
            "langs": {"spl_tokens": {"dir": str(special), "type": "bpe"}, "en": tokenizer},
            "custom_tokenizer": {
                "_target_": "nemo.collections.common.tokenizers.canary_tokenizer.CanaryTokenizer"
            },
        },
        "transf_decoder": {
            "_target_": f"{ASR}.modules.transformer.get_nemo_transformer",
            "encoder": None,
            "config_dict": {**layers, "num_attention_heads": 2, "max_sequence_length": 512},
        },
        "head": {
            "_target_": f"{ASR}.parts.submodules.token_classifier.TokenClassifier",
            "hidden_size": width,
        },
        "loss": {"_target_": "nemo.collections.common.losses.SmoothedCrossEntropyLoss"},
    }


def written(content, path="model.yaml"):
    Path(path).write_text(yaml.safe_dump(content))
    return path


def built(kind, content):
    classes = {
        "ctc": models.EncDecCTCModelBPE,
        "characters": models.EncDecCTCModel,
        "hybrid": models.EncDecHybridRNNTCTCBPEModel,
        "attention": models.EncDecMultiTaskModel,
    }
    return classes.get(kind, models.EncDecRNNTBPEModel)(OmegaConf.create(content["model"]))


def as_batch(kind, audio, text):
    """Each of the two is a padded tensor and its lengths."""
    if kind == "attention":
        return PromptedAudioToTextMiniBatch(*audio, *text, *text, *text)
    return *audio, *text


def real_peak(kind, content, size, seconds, tokens):
    """The most tensor bytes in two steps of `Trainer.fit`, from before the model is made."""

    def batches():
        for _ in range(2):
            samples = round(seconds * 16000)
            # A transducer's loss is slow on a CPU, and padding takes the memory of full rows.
            is_full = torch.arange(size) % {"rnnt": size, "fused": 8}.get(kind, 1) == 0
            audio = torch.randn(size, samples), torch.where(is_full, samples, 800)
            text = torch.randint(3, 20, (size, tokens)), torch.where(is_full, tokens, 1)
            yield as_batch(kind, audio, text)

    class Sized:
        """Lightning would otherwise fetch a batch ahead."""

        __iter__, __len__ = staticmethod(batches), staticmethod(lambda: 2)

    # What an earlier profile allocated would be freed during this one, and hide its peak.
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        model = built(kind, content)
        trainer = Trainer(max_steps=2, precision=content["trainer"].get("precision"), **QUIET)
        model.set_trainer(trainer)
        trainer.fit(model, Sized())
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
    blocks = sorted(
        (e["ts"], n, e["args"]) for n, e in enumerate(events) if e["name"] == "[memory]"
    )
    return int(torch.tensor([block["Bytes"] for *_, block in blocks]).cumsum(0).max())
