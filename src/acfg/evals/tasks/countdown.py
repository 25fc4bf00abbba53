"""Countdown: reach a target from a few numbers. A puzzle `15,44,79,50` is solved by `44-15=29,79-29=50`."""

import operator
import random
import re
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction

INSTRUCTION = "Use each number but the last exactly once, with +, -, * and /, to reach the last number."
GAP, STOP = " ", "\n"  # between a label and its value, and after an answer
LEVELS, SIZE = range(3, 6), 992  # the size is the number of scored items at each level
DREAM_FILE, DREAM_LEVEL, DREAM_LENGTH = "cd{}_test.jsonl", 4, 32
_NUMBER = r"[ \t]*(-?[0-9]{1,30})[ \t]*"
_EQUATION = re.compile(f"{_NUMBER}([-+*/]){_NUMBER}={_NUMBER}")
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": Fraction}


def level_of(puzzle: str) -> int | None:
    """How many numbers the puzzle gives, or None if the text is not a puzzle."""
    return puzzle.count(",") if re.fullmatch(f"{_NUMBER}(,{_NUMBER})+", puzzle) else None


def grade(puzzle: str, answer: str) -> bool | None:
    """Whether `answer` solves the puzzle, or None if it is not a list of equations."""
    equations = answer.strip().split(",")
    if not all(map(_EQUATION.fullmatch, equations)):
        return None
    return _numbers_left(puzzle, equations) == Counter([int(puzzle.rpartition(",")[2])])


def is_valid_prefix(puzzle: str, answer: str, mid_number: bool) -> bool:
    """Whether the equations are a correct start of a solution. With `mid_number`, the last number may lack digits."""
    equations = answer.strip().split(",")
    left = _numbers_left(puzzle, equations)
    if left is None:
        return mid_number and _numbers_left(puzzle, equations[:-1]) is not None
    return left.total() > 1


def _numbers_left(puzzle: str, equations: list[str]) -> Counter[int] | None:
    """The numbers left after the equations, or None if one is false or uses a number that is not available."""
    available = Counter(map(int, puzzle.split(",")[:-1]))
    for equation in filter(None, map(_EQUATION.fullmatch, equations)):
        left, sign, right, result = int(equation[1]), equation[2], int(equation[3]), int(equation[4])
        used = Counter([left, right])
        if not used <= available or (sign == "/" and not right) or _OPERATIONS[sign](left, right) != result:
            return None
        available = available - used + Counter([result])
    return available


def generate(level: int, rng: random.Random) -> Iterator[tuple[str, str]]:
    """Yield distinct puzzles with their solutions, without end. Numbers are 1 to 99, and targets 10 to 100."""
    seen = set()
    while True:
        numbers = [rng.randint(1, 99) for _ in range(level)]
        pool, equations = list(numbers), []
        while len(pool) > 1:
            rng.shuffle(pool)
            right, left = sorted([pool.pop(), pool.pop()])
            sign = rng.choice("+-*/" if right and left % right == 0 else "+-*")
            pool.append(int(_OPERATIONS[sign](left, right)))
            equations.append(f"{left}{sign}{right}={pool[-1]}")
        key = (*sorted(numbers), pool[0])
        if 10 <= pool[0] <= 100 and key not in seen:
            seen.add(key)
            yield ",".join(map(str, [*numbers, pool[0]])), ",".join(equations)
