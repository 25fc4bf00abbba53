"""4x4 Sudoku. A grid is four lines of four digits, with 0 for a blank."""

import random
import re
from collections.abc import Iterator
from functools import cache
from itertools import permutations
from operator import itemgetter

INSTRUCTION = "Replace each 0 so that every row, column and 2x2 box of the grid holds the digits 1 to 4."
GAP, STOP = "\n", "\n\n"
LEVELS, SIZE = range(4, 13), 100
DREAM_FILE, DREAM_LEVEL, DREAM_LENGTH = "sudoku_4x4_{}.jsonl", 10, 24
_GRID = re.compile(r"[0-9]{4}(\n[0-9]{4}){3}")
_GROUPS = [
    *([4 * row + column for column in range(4)] for row in range(4)),
    *([4 * row + column for row in range(4)] for column in range(4)),
    *([corner, corner + 1, corner + 4, corner + 5] for corner in (0, 2, 8, 10)),
]


def _parse_grid(text: str) -> str | None:
    grid = "\n".join(line.strip() for line in text.strip().split("\n"))
    return grid.replace("\n", "") if _GRID.fullmatch(grid) else None


def _format_grid(cells: str) -> str:
    return "\n".join(cells[start : start + 4] for start in range(0, 16, 4))


def level_of(puzzle: str) -> int | None:
    """How many cells the puzzle gives, or None if the text is not a puzzle."""
    cells = _parse_grid(puzzle)
    return None if cells is None else 16 - cells.count("0")


def grade(puzzle: str, answer: str) -> bool | None:
    """Whether `answer` solves the puzzle, or None if it is not a grid."""
    givens, cells = _parse_grid(puzzle), _parse_grid(answer)
    if givens is None or cells is None:
        return None
    keeps_givens = all(given in ("0", cell) for given, cell in zip(givens, cells, strict=True))
    return keeps_givens and all({cells[i] for i in group} == set("1234") for group in _GROUPS)


@cache
def solved_grids() -> list[str]:
    """All 288 solved grids."""

    def has_no_repeat(cells: str) -> bool:
        filled = ([cells[i] for i in group if i < len(cells)] for group in _GROUPS)
        return all(len(set(digits)) == len(digits) for digits in filled)

    grids = [""]
    for _ in range(4):
        grids = [cells for grid in grids for row in permutations("1234") if has_no_repeat(cells := grid + "".join(row))]
    return grids


def generate(level: int, rng: random.Random) -> Iterator[tuple[str, str]]:
    """Yield distinct puzzles with their solutions. Each puzzle has exactly one solution."""
    seen = set()
    while True:
        solution, shown = rng.choice(solved_grids()), rng.sample(range(16), level)
        pick = itemgetter(*shown)
        givens = "".join(cell if i in shown else "0" for i, cell in enumerate(solution))
        if givens not in seen and list(map(pick, solved_grids())).count(pick(solution)) == 1:
            seen.add(givens)
            yield _format_grid(givens), _format_grid(solution)
