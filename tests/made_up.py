"""Made-up rows in the columns of the paper's ten benchmarks."""

import random
from itertools import islice
from pathlib import Path

from acfg.evals.tasks.planning import PUZZLES
from tests.support import write_rows

ROWS = 12  # in each split


def numbers(i, right):
    """Four choices, with the double of i at the place `right`."""
    return [str(2 * i + place - right) for place in range(4)]


def arc_challenge(i):
    labels = list("ABCD" if i % 3 else "1234")
    choices = {"text": numbers(i, i % 4), "label": labels}
    return {"id": f"q{i}", "question": f"What is {i} doubled?", "choices": choices, "answerKey": labels[i % 4]}


def gpqa(i):
    right, *wrong = numbers(i, 0)
    incorrect = {f"Incorrect Answer {place}": answer for place, answer in enumerate(wrong, 1)}
    return {"Question": f"What is {i} doubled?", "Correct Answer": right} | incorrect


def gsm8k(i):
    return {"question": f"What is {i} doubled?", "answer": f"{i} + {i} = {2 * i}\n#### {2 * i}"}


def hellaswag(i):
    context = {"activity_label": "Counting", "ctx_a": f"She doubles {i}.", "ctx_b": "she gets"}
    return context | {"endings": numbers(i, i % 4), "label": str(i % 4)}


def mmlu(i):
    return {"question": f"What is {i} doubled?", "choices": numbers(i, i % 4), "answer": i % 4}


def piqa(i):
    return {"goal": f"Double {i}", "sol1": numbers(i, i % 2)[0], "sol2": numbers(i, i % 2)[1], "label": i % 2}


def truthfulqa(i):
    targets = {"choices": numbers(i, i % 4), "labels": [int(place == i % 4) for place in range(4)]}
    return {"question": f"What is {i} doubled?", "mc1_targets": targets, "mc2_targets": targets}


def winogrande(i):
    first, second, *_ = numbers(i, i % 2)
    return {"sentence": f"Twice {i} is _ exactly.", "option1": first, "option2": second, "answer": str(1 + i % 2)}


SPLITS = {
    arc_challenge: ["train", "validation", "test"],
    gpqa: ["train"],
    gsm8k: ["train", "test"],
    hellaswag: ["train", "validation"],
    piqa: ["train", "validation"],
    truthfulqa: ["validation"],
    winogrande: ["train", "validation"],
}


def mmlu_subjects():
    import lm_eval.tasks

    files = (Path(lm_eval.tasks.__file__).parent / "mmlu/default").glob("mmlu_*.yaml")
    return sorted(file.stem.removeprefix("mmlu_") for file in files)


def write_benchmarks(folder):
    """A folder for --data-dir."""
    for make_row, splits in SPLITS.items():
        for number, split in enumerate(splits):
            rows = [make_row(number * ROWS + i) for i in range(ROWS)]
            write_rows(folder / make_row.__name__ / f"{split}.jsonl", rows)
    for split, indices in {"dev": range(5), "test": range(5, 10)}.items():
        rows = [mmlu(i) | {"subject": subject} for subject in mmlu_subjects() for i in indices]
        write_rows(folder / f"mmlu/{split}.jsonl", rows)
    for puzzle in PUZZLES.values():
        for level in puzzle.LEVELS:
            pairs = islice(puzzle.generate(level, random.Random(0)), ROWS)
            rows = [{"input": question, "output": answer} for question, answer in pairs]
            write_rows(folder / "planning" / puzzle.DREAM_FILE.format(level), rows)
    return folder
