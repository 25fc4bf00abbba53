"""Countdown and Sudoku as few-shot tasks, after Dream's protocol."""

import random
from hashlib import sha256
from http.client import HTTPException
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from acfg.errors import check_choice, check_integer
from acfg.evals.spec import BENCHMARKS, PLANNING_SHOTS, Spec
from acfg.evals.tasks import countdown, sudoku
from acfg.evals.tasks.task import Answers, Item, Request, Score, Task
from acfg.settings import DIFFUSION_LENGTH
from acfg.util.reading import read_rows, tables_in
from acfg.util.writing import cache_folder, write_text

DREAM_SAMPLER = {"schedule": "dream", "order": "entropy", "top_k": 50}
# Dream's planning files (Apache 2.0), at a pinned commit.
BASE_URL = "https://raw.githubusercontent.com/DreamLM/Dream/fac0a7f2664b4adf0925fe682b7866923fa2d62b/eval/data"
MAX_BYTES = 2**20
CHECKSUMS = BENCHMARKS["dream_files"]
PUZZLES = {"countdown": countdown, "sudoku": sudoku}  # each module has the same constants and functions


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
        self.instruction = spec.instructions.get(kind, self.puzzle.INSTRUCTION)
        self.shots = PLANNING_SHOTS if spec.shots is None else spec.shots
        check_integer(f"shots for {self.name}", self.shots, low=0, high=PLANNING_SHOTS)

        levels = [self.puzzle.DREAM_LEVEL] if spec.preset == "dream" else list(self.puzzle.LEVELS)
        if level:
            check_choice(f"level of {self.name}", level, list(map(str, self.puzzle.LEVELS)))
            levels = [int(level)]
        self.sizes = dict.fromkeys(levels, self.puzzle.SIZE)
        by_level = [self._build_items(level) for level in levels]
        # `limit` draws its items at random from each level in turn.
        shuffled = [random.Random(spec.items_seed).sample(items, len(items)) for items in by_level]
        kept = set([item.id for turn in zip_longest(*shuffled) for item in turn if item][: spec.limit])
        self.items = [item for items in by_level for item in items if item.id in kept]

    def grade(self, answers: Answers) -> list[list[Score]]:
        return [[self._score(item.question, answer)] for item, (answer,) in zip(self.items, answers, strict=True)]

    def _score(self, puzzle: str, answer: dict[str, Any]) -> Score:
        text = answer["text"]
        if self.spec.preset == "dream" and self.puzzle is sudoku:
            text = text.replace(" ", "")  # as Dream's script does
        solved, at_length = self.puzzle.grade(puzzle, text), answer.get("finish_reason") == "length"
        # A solution may be cut off by the length limit, or by our stop string after the first of several lines.
        was_stopped = solved is False and self.puzzle is countdown and (at_length or answer.get("stop_string"))
        is_cut = bool(was_stopped) and countdown.is_valid_prefix(puzzle, text, mid_number=at_length)
        vote = "" if solved is None else "".join(text.split())
        return Score("solved", int(bool(solved)), unparsed=solved is None or is_cut, vote=vote)

    def _build_items(self, level: int) -> list[Item]:
        rows, gap, as_dream = self._load_puzzles(level), self.puzzle.GAP, self.spec.preset == "dream"
        examples = [f"Input:{gap}{question}\nOutput:{gap}{solution}" for question, solution in rows[: self.shots]]
        # The prompt ends without a space, which belongs to the answer's first token. Dream's script does end with one.
        ending = gap.rstrip(" ") + (" " if as_dream else "")
        preset = {"length": self.puzzle.DREAM_LENGTH, **DREAM_SAMPLER} if as_dream else {"length": DIFFUSION_LENGTH}
        settings, items = preset | {"stop": [self.puzzle.STOP], "seed": self.spec.seed}, []
        for index, (puzzle, solution) in enumerate(rows[PLANNING_SHOTS:]):
            text = "\n\n".join(filter(None, [self.instruction, *examples, f"Input:{gap}{puzzle}\nOutput:{ending}"]))
            asked = Request("generation", self.spec.framed(text), settings, bos=not as_dream, row={"question": puzzle})
            items.append(Item(f"{level}/{index}", [asked], solution, puzzle, level, preamble=self.instruction))
        return items

    def _load_puzzles(self, level: int) -> list[tuple[str, str]]:
        """The few-shot examples, then the puzzles to score, each with its solution."""
        if not self.name.endswith("_generated"):
            self.source, rows = read_dream_file(self.name, level, self.spec.data_dir)
            return rows
        self.source = f"generated with seed {self.spec.items_seed}"
        generated = self.puzzle.generate(level, random.Random(f"{self.spec.items_seed}/{level}"))
        if self.spec.held_out_puzzles:
            self.source += ", among the held-out puzzles"
            generated = (row for row in generated if is_held_out(row[0]))
        return list(islice(generated, PLANNING_SHOTS + self.puzzle.SIZE))


def read_dream_file(kind: str, level: int, data_dir: str | None) -> tuple[str, list[tuple[str, str]]]:
    """Where the file came from, and its puzzles with their solutions."""
    rules, file = PUZZLES[kind], PUZZLES[kind].DREAM_FILE.format(level)
    folder = Path(data_dir, "planning") if data_dir else None
    if folder and folder.is_dir():
        source, path = str(folder), tables_in(folder).get(Path(file).stem, folder / file)
    else:
        source, path = BASE_URL, fetch(file)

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


def fetch(name: str) -> Path:
    path, url = cache_folder() / name, f"{BASE_URL}/{name}"
    if path.exists() and sha256(path.read_bytes()).hexdigest() == CHECKSUMS[name]:
        return path
    try:
        with urlopen(url, timeout=30) as response:
            content = response.read(MAX_BYTES)
    except (OSError, HTTPException) as error:
        raise ValueError(
            f"could not download {url} ({error}): put it in planning/ under --data-dir, "
            "or run --tasks planning_generated, which needs no data"
        ) from None
    if sha256(content).hexdigest() != CHECKSUMS[name]:
        raise ValueError(f"{url} does not have the expected checksum, so it was not used")
    write_text(path, content.decode(), makes_folder=True)
    return path
