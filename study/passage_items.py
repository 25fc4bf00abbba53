"""Writes the passage tasks. Usage: python study/passage_items.py DATA, a folder as for --data-dir.

Each is a SciQ question after its passage. In `swapped`, the passage names a distractor wherever it named the answer,
and that distractor counts as right. So a model that answers from memory is wrong.
"""

import json
import re
import sys
from pathlib import Path

from tokenizers import Tokenizer

OUT = Path("runs/study")
PASSAGE_WORDS = 150
MODELS = ("answerdotai/ModernBERT-base", "FacebookAI/roberta-base")


def as_word(text):
    return re.compile(rf"\b{re.escape(text)}\b", re.IGNORECASE)


def both_rows(question, tokenizers):
    """The true row and the swapped one, or None if the question does not fit."""

    def is_one_token(word):
        return all(len(each.encode(" " + word, add_special_tokens=False)) == 1 for each in tokenizers)

    passage, answer = question["support"].strip(), question["correct_answer"].lower()
    if len(passage.split()) > PASSAGE_WORDS or not is_one_token(answer) or not as_word(answer).search(passage):
        return None
    distractors = [question[f"distractor{i}"].lower() for i in (1, 2, 3)]
    usable = [word for word in distractors if is_one_token(word) and not as_word(word).search(passage)]
    if not usable:
        return None
    asked = f"Question: {question['question']}\nAnswer:"
    versions = ((passage, answer), (as_word(answer).sub(usable[0], passage), usable[0]))
    return [{"context": text, "prompt": f"{text}\n{asked}", "answer": right} for text, right in versions]


def main(data, tokenizers):
    questions = map(json.loads, (data / "sciq/test.jsonl").read_text(encoding="utf-8").splitlines())
    pairs = [pair for question in questions if (pair := both_rows(question, tokenizers))]
    OUT.mkdir(parents=True, exist_ok=True)
    for name, rows in zip(("true", "swapped"), zip(*pairs, strict=True), strict=True):
        (OUT / f"{name}_passage.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    print(f"{len(pairs)} questions")


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Tokenizer.from_pretrained(name) for name in MODELS])
