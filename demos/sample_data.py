"""Small seeded datasets for the demos and the tests."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import sentencepiece
import soundfile
from PIL import Image, ImageDraw

COLOURS = {"red": (220, 40, 40), "green": (40, 200, 60), "blue": (50, 80, 230)}
WORDS = "north south east west stop go left right signal rail train track".split()
SAMPLE_RATE = 16000


def shapes(folder: Path, train: int = 32, valid: int = 8, size: int = 128) -> Path:
    """Coloured boxes, one colour rare, with YOLO labels and a COCO file for each split."""
    rng = np.random.default_rng(0)
    for split, count in {"train": train, "valid": valid}.items():
        for part in ("images", "labels"):
            (folder / split / part).mkdir(parents=True, exist_ok=True)
        images, annotations = [], []
        for number in range(1, count + 1):
            picture = Image.fromarray(rng.integers(90, 130, (size, size, 3), dtype=np.uint8))
            lines = []
            for label in (0, 2 if number % 8 == 0 else 1):
                w, h = rng.integers(size // 5, size // 2, 2).tolist()
                x, y = int(rng.integers(size - w)), int(rng.integers(size - h))
                ImageDraw.Draw(picture).rectangle([x, y, x + w, y + h], [*COLOURS.values()][label])
                lines.append(
                    f"{label} {(x + w / 2) / size} {(y + h / 2) / size} {w / size} {h / size}"
                )
                ids = {"id": len(annotations) + 1, "image_id": number, "category_id": label + 1}
                annotations.append({**ids, "bbox": [x, y, w, h], "area": w * h, "iscrowd": 0})
            name = f"{number:03}.png"
            picture.save(folder / split / "images" / name)
            (folder / split / "labels" / name).with_suffix(".txt").write_text(
                "\n".join(lines) + "\n"
            )
            images.append({"id": number, "file_name": name, "width": size, "height": size})
        categories = [{"id": n, "name": name} for n, name in enumerate(COLOURS, 1)]
        coco = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        (folder / split / "coco.json").write_text(json.dumps(coco))
    yaml = f"train: train/images\nval: valid/images\nnames: [{', '.join(COLOURS)}]\n"
    (folder / "data.yaml").write_text(yaml)
    return folder


def digits(folder: Path) -> Path:
    """The handwritten digits that scikit-learn ships, as two CSV files with the label first."""
    from sklearn.datasets import load_digits

    data = load_digits()
    folder.mkdir(parents=True, exist_ok=True)
    table, header = (
        np.column_stack([data.target, data.data]),
        ",".join(["digit", *data.feature_names]),
    )
    for name, rows in {"train": table[:1400], "valid": table[1400:]}.items():
        np.savetxt(folder / f"{name}.csv", rows, "%d", ",", header=header, comments="")
    return folder


def speech(folder: Path, utterances: int = 200) -> Path:
    """A tone for each word. The last row has far more text than its audio could hold."""
    rng = np.random.default_rng(0)
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(utterances):
        words = rng.integers(len(WORDS), size=rng.integers(2, 9))
        times = np.arange(int(SAMPLE_RATE * rng.uniform(0.25, 0.35))) / SAMPLE_RATE
        audio = np.concatenate([0.3 * np.sin(2 * np.pi * (300 + 200 * w) * times) for w in words])
        soundfile.write(folder / "audio" / f"{number}.wav", audio, SAMPLE_RATE)
        text = " ".join(WORDS[word] for word in words)
        seconds = len(audio) / SAMPLE_RATE
        rows.append({"audio_filepath": f"audio/{number}.wav", "duration": seconds, "text": text})
    tokenizer(folder / "tokenizer", [row["text"] for row in rows])
    rows[-1]["text"] = " ".join(WORDS * 10)
    (folder / "train.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def tokenizer(folder: Path, texts: Iterable[str], pieces: int = 64) -> Path:
    """A BPE model in the folder layout that NeMo's models expect."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=file,
            model_type="bpe",
            vocab_size=pieces,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    vocabulary = [model.id_to_piece(number) for number in range(len(model))]
    (folder / "vocab.txt").write_text("\n".join(vocabulary) + "\n", encoding="utf-8")
    return folder
