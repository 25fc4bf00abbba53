"""The puzzle-specific parts of training: the tokenizer and the data. To train on another task, replace this file."""

import math
import random
import re
from collections.abc import Iterator
from itertools import islice

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from torch import Tensor

from acfg.evals.tasks.planning import PUZZLES, canonical, is_held_out, read_dream_file

END, MASK, UNKNOWN = "<|endoftext|>", "<|mdm_mask|>", "<unk>"
NUMBERS = 256  # each number below this is one token, whose id is the number
LABELS = ["Input: ", "Input:\n", "\nOutput:", "\nOutput:\n"]
ANSWER_LENGTH = 20  # a Sudoku's 16 digits and 3 newlines, and an end token
# Saved in config.json, so that acfg rejects other prompts and needs no --length. See docs/puzzle-model.md.
DOMAIN = {
    "answer_length": ANSWER_LENGTH,
    "prompt_pattern": r"Input: ([1-9]?\d|100)(,([1-9]?\d|100)){3,5}\nOutput:|Input:(\n[0-4]{4}){4}\nOutput:\n",
    "reads": "the prompts of the tasks countdown and sudoku, or one puzzle: 'Input: 15,44,79,50 Output:' (3 to 5 "
    "numbers and a target, none above 100) or 'Input: 1003 0300 3210 4132 Output:' (a 4x4 grid, with 0 for a blank)",
    "held_out_puzzles": True,
}

# Each training step uses one batch for each entry: (puzzle, difficulty levels, number of rows).
BATCHES = [("countdown", [3], 80), ("countdown", [4], 32), ("sudoku", [4, 4, 5, 5, 6, 7, 8, 9, 10, 11, 12], 11)]


def build_tokenizer() -> Tokenizer:
    pieces = [*map(str, range(NUMBERS)), *"+-*/=,\n", *LABELS, UNKNOWN]
    tokenizer = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(pieces)}, UNKNOWN))
    instructions = "|".join(re.escape(puzzle.INSTRUCTION) for puzzle in PUZZLES.values())
    replacements = [
        (rf"\A\s*({instructions})\s*", ""),
        # Remove the few-shot examples. A model trained on the task does not need them, and they are 8/9 of a prompt.
        (r"Input:[\d,\s]+Output:[-+*/=\d,\s]+(?=Input:)", ""),
        # Normalise the white space around the labels and between a Sudoku's rows.
        (r"\s*Input:\s*", "Input: "),
        (r"\s*Output:\s*", "\nOutput:"),
        (r"(?<=Input:) (?=\d{4})|(?<=\d{4})\s+(?=\d{4})", "\n"),
        (r"(?<=\d{4})\nOutput:", "\nOutput:\n"),
        (r"(?<!Input:)(?<!\d) +| +(?!\d)", ""),
    ]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(Regex(old), new) for old, new in replacements])
    # Longer runs of digits, such as a Sudoku's rows, are read digit by digit.
    number = r"(?<!\d)(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(?!\d)"
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(rf"Input:[ \n]|\nOutput:\n?|{number}|[\s\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens([END, MASK])
    return tokenizer


def number_embeddings(width: int) -> Tensor:
    """Initial embeddings [NUMBERS, width] of sine waves. With random ones, arithmetic is learnt much more slowly."""
    periods = torch.cat([torch.tensor([2.0, 3, 4, 5, 7, 10]), torch.logspace(1.1, 3, width // 2 - 6)])
    angles = 2 * math.pi * torch.arange(NUMBERS)[:, None] / periods
    return math.sqrt(2) * torch.cat([angles.sin(), angles.cos()], dim=1)


class Data:
    def __init__(self, data_dir: str | None) -> None:
        self.dream_puzzles = {
            canonical(puzzle)
            for kind in PUZZLES
            for level in PUZZLES[kind].LEVELS
            for puzzle, _ in read_dream_file(kind, level, data_dir)[1]
        }

    def batches(self, rng: random.Random) -> list[list[tuple[str, str]]]:
        """One step's prompts and answers. The prompts of one batch have the same number of tokens."""
        batches = []
        for kind, levels, rows in BATCHES:
            per_level = rows // len(levels)
            batches.append([pair for level in levels for pair in islice(self.pairs(kind, level, rng), per_level)])
        return batches

    def pairs(self, kind: str, level: int, rng: random.Random) -> Iterator[tuple[str, str]]:
        for puzzle, solution in PUZZLES[kind].generate(level, rng):
            if is_held_out(puzzle) or canonical(puzzle) in self.dream_puzzles:
                continue
            if kind == "sudoku":
                yield f"Input:\n{puzzle}\nOutput:\n", solution
            elif max(map(int, re.findall(r"\d+", solution))) < NUMBERS:
                yield f"Input: {puzzle}\nOutput:", solution
