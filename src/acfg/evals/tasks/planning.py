"""Countdown and Sudoku as few-shot tasks, after Dream's protocol."""

import random
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice, zip_longest
from pathlib import Path
from types import ModuleType
from typing import Any

from acfg.evals.presets import PLANNING_SHOTS
from acfg.evals.spec import Spec
from acfg.evals.tasks import countdown, download, sudoku
from acfg.evals.tasks.task import Item, Request, Score, Task
from acfg.settings import DIFFUSION_LENGTH
from acfg.util.checks import check_choice, check_integer
from acfg.util.reading import read_rows, tables_in

DREAM_SAMPLER = {"schedule": "dream", "order": "entropy", "top_k": 50}


@dataclass(frozen=True)
class Puzzle:
    rules: ModuleType  # with level_of, grade and generate
    instruction: str
    gap: str  # between a label and its value
    stop: str
    levels: range
    size: int  # the number of scored items at each level
    file: str
    dream_level: int
    dream_length: int


PUZZLES = {
    "countdown": Puzzle(
        countdown,
        "Use each number but the last exactly once, with +, -, * and /, to reach the last number.",
        gap=" ",
        stop="\n",
        levels=range(3, 6),
        size=992,
        file="cd{}_test.jsonl",
        dream_level=4,
        dream_length=32,
    ),
    "sudoku": Puzzle(
        sudoku,
        "Replace each 0 so that every row, column and 2x2 box of the grid holds the digits 1 to 4.",
        gap="\n",
        stop="\n\n",
        levels=range(4, 13),
        size=100,
        file="sudoku_4x4_{}.jsonl",
        dream_level=10,
        dream_length=24,
    ),
}


def puzzle_of(name: str) -> str | None:
    """The puzzle in a task name such as `sudoku`, `sudoku:10` or `sudoku_generated`, or None."""
    kind = name.partition(":")[0].removesuffix("_generated")
    return kind if kind in PUZZLES else None


class Planning(Task):
    kind = "planning"

    def __init__(self, name: str, spec: Spec) -> None:
        self.name, _, level = name.partition(":")
        kind = self.name.removesuffix("_generated")
        self.puzzle, self.spec = PUZZLES[kind], spec
        self.generated = kind != self.name
        self.instruction = spec.instructions.get(kind, self.puzzle.instruction)
        self.shots = PLANNING_SHOTS if spec.shots is None else spec.shots
        check_integer(f"shots for {self.name}", self.shots, low=0, high=PLANNING_SHOTS)

        levels = [self.puzzle.dream_level] if spec.preset == "dream" else list(self.puzzle.levels)
        if level:
            check_choice(f"level of {self.name}", level, list(map(str, self.puzzle.levels)))
            levels = [int(level)]
        self.sizes = dict.fromkeys(levels, self.puzzle.size)
        self.items = _apply_limit([self._build_items(level) for level in levels], spec)

    def grade(self, answers: list[list[dict[str, Any]]]) -> list[list[Score]]:
        return [[self._score(item.question, answer)] for item, (answer,) in zip(self.items, answers, strict=True)]

    def _score(self, puzzle: str, answer: dict[str, Any]) -> Score:
        text = answer["text"]
        if self.spec.preset == "dream" and self.puzzle.rules is sudoku:
            text = text.replace(" ", "")  # as Dream's script does
        solved, at_length = self.puzzle.rules.grade(puzzle, text), answer.get("finish_reason") == "length"
        # A solution may be cut off by the length limit, or by our stop string after the first of several lines.
        was_stopped = solved is False and self.puzzle.rules is countdown and (at_length or answer.get("stop_string"))
        is_cut = bool(was_stopped) and countdown.is_valid_prefix(puzzle, text, mid_number=at_length)
        vote = "" if solved is None else "".join(text.split())
        return Score("solved", int(bool(solved)), unparsed=solved is None or is_cut, vote=vote)

    def _build_items(self, level: int) -> list[Item]:
        rows, items = self._load_puzzles(level), []
        for index, (puzzle, solution) in enumerate(rows[PLANNING_SHOTS:]):
            requests = [self._build_request(rows[: self.shots], puzzle)]
            items.append(Item(f"{level}/{index}", requests, solution, puzzle, level, preamble=self.instruction))
        return items

    def _build_request(self, shots: list[tuple[str, str]], puzzle: str) -> Request:
        gap, as_dream = self.puzzle.gap, self.spec.preset == "dream"
        examples = [f"Input:{gap}{question}\nOutput:{gap}{solution}" for question, solution in shots]
        # The prompt ends without a space, which belongs to the answer's first token. Dream's script does end with one.
        ending = gap.rstrip(" ") + (" " if as_dream else "")
        text = "\n\n".join(filter(None, [self.instruction, *examples, f"Input:{gap}{puzzle}\nOutput:{ending}"]))
        preset = {"length": self.puzzle.dream_length, **DREAM_SAMPLER} if as_dream else {"length": DIFFUSION_LENGTH}
        prompt = [{"role": "user", "content": text}] if self.spec.chat else text
        settings = preset | {"stop": [self.puzzle.stop], "seed": self.spec.seed}
        return Request("generation", prompt, settings, bos=not as_dream, row={"question": puzzle})

    def _load_puzzles(self, level: int) -> list[tuple[str, str]]:
        """The few-shot examples, then the puzzles to score, each with its solution."""
        rules = self.puzzle.rules
        if self.generated:
            self.source = f"generated with seed {self.spec.items_seed}"
            rng = random.Random(f"{self.spec.items_seed}/{level}")
            rows = rules.generate(level, rng)
            if self.spec.held_out_puzzles:
                self.source += ", among the held-out puzzles"
                rows = (row for row in rows if is_held_out(row[0]))
            return list(islice(rows, PLANNING_SHOTS + self.puzzle.size))
        self.source, rows = read_dream_file(self.name, level, self.spec.data_dir)
        return rows


def read_dream_file(kind: str, level: int, data_dir: str | None) -> tuple[str, list[tuple[str, str]]]:
    """Where the file came from, and its puzzles with their solutions."""
    rules, file = PUZZLES[kind].rules, PUZZLES[kind].file.format(level)
    folder = Path(data_dir, "planning") if data_dir else None
    if folder and folder.is_dir():
        source, path = str(folder), tables_in(folder).get(Path(file).stem, folder / file)
    else:
        source, path = download.BASE_URL, download.fetch(file)

    rows = []
    for where, fields in read_rows(path, ["input", "output"]):
        puzzle, solution = fields["input"], fields["output"]
        if not isinstance(puzzle, str) or not isinstance(solution, str) or rules.level_of(puzzle) != level:
            raise ValueError(f"{where}: this is not a {kind} puzzle of level {level} with its solution")
        rows.append((puzzle, solution))
    if len(rows) <= PLANNING_SHOTS:
        raise ValueError(f"{path} has nothing to score: its first {PLANNING_SHOTS} rows are the examples")
    return source, rows


def canonical(puzzle: str) -> str:
    """The puzzle's numbers and target in sorted order, so that reordered Countdown puzzles are equal."""
    return ",".join(sorted(puzzle.split(",")))


def is_held_out(puzzle: str) -> bool:
    """True for a fixed eighth of all puzzles. `builtin:puzzles` was not trained on them, and is tested on them."""
    return sha256(canonical(puzzle).encode()).digest()[0] % 8 == 0


def _apply_limit(levels: list[list[Item]], spec: Spec) -> list[Item]:
    """The items that `limit` keeps, drawn at random from each level in turn."""
    shuffled = [random.Random(spec.items_seed).sample(items, len(items)) for items in levels]
    in_turn = [item.id for turn in zip_longest(*shuffled) for item in turn if item]
    kept = set(in_turn[: spec.limit])
    return [item for items in levels for item in items if item.id in kept]
