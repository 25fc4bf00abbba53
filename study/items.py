"""Writes the study's tuning items and test items. Usage: python study/items.py DATA, a folder as for --data-dir.

Some LAMBADA and SciQ items were looked at while `short` and `shallow` were designed. Those serve for tuning only.
"""

import json
import random
import sys
from pathlib import Path

from tokenizers import Tokenizer

OUT = Path("runs/study")
PROMPT_WORDS = 14
PASSAGE_WORDS = 300  # RoBERTa reads at most 512 tokens


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    print(f"{path}: {len(rows)} rows")


def drawn(rows, limit):
    """The indices that `--limit` keeps with seed 0."""
    return set(random.Random(0).sample(range(len(rows)), len(rows))[:limit])


def split(rows, seen):
    return {
        "tuning": [row for i, row in enumerate(rows) if i in seen],
        "test": [row for i, row in enumerate(rows) if i not in seen],
    }


def main(data, tokenizer):
    passages, questions = read(data / "lambada_openai/test.jsonl"), read(data / "sciq/test.jsonl")
    lambada = split(passages, drawn(passages, 1500) | set(range(len(passages))[-700:]))
    lengths = [len(tokenizer.encode(" " + row["correct_answer"], add_special_tokens=False)) for row in questions]
    sciq = split(questions, drawn(questions, 700) | {i for i, length in enumerate(lengths) if length == 1})
    train = read(data / "winogrande/train.jsonl")
    winogrande = {"tuning": train, "test": read(data / "winogrande/validation.jsonl")}

    for part in ("tuning", "test"):
        folder = OUT / f"{part}-items"
        # Every tenth passage gives its first words as a prompt to continue, and is no LAMBADA item.
        openings = [" ".join(row["text"].split()[:PROMPT_WORDS]) for row in lambada[part][::10]]
        write(folder / "stories.jsonl", [{"prompt": opening} for opening in openings])
        write(folder / "lambada_openai/test.jsonl", [row for i, row in enumerate(lambada[part]) if i % 10])
        write(folder / "sciq/test.jsonl", [row for row in sciq[part] if len(row["support"].split()) <= PASSAGE_WORDS])
        write(folder / "winogrande/validation.jsonl", winogrande[part])
        write(folder / "winogrande/train.jsonl", train)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Tokenizer.from_pretrained("answerdotai/ModernBERT-base"))
