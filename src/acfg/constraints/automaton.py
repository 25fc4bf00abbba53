"""Compiles a constraint to an automaton over tokens. This runs as its own process, under a time and memory limit."""

import json
import pickle
import sys
from typing import NamedTuple

import numpy as np

from acfg.constraints.patterns import Translation

MAX_STATES, MAX_EDGES = 20_000, 1_000_000  # a step's time grows with the edges
MAX_MEMORY = 2 * 2**30
BEGIN, END = 0, 1  # the states before the first token, and after an end token


class Vocabulary(NamedTuple):
    pieces: list[bytes]  # each token's bytes; empty if it may not be written
    first_pieces: dict[int, bytes]  # where they differ at the start of a text, which may drop a space
    end_ids: list[int]


class Automaton(NamedTuple):
    """Tokens with the same transitions form a class. An edge is a class with its source state and its target state."""

    states: int
    token_class: np.ndarray  # [V]
    edges: np.ndarray  # [3, e] the classes in ascending order, the sources and the targets


def compile_automaton(kind: str, text: str, vocabulary: Vocabulary) -> Automaton:
    from acfg.constraints.schemas import schema_pattern

    table, accepting = _byte_automaton(str(Translation(text)) if kind == "regex" else schema_pattern(json.loads(text)))
    size, firsts = len(vocabulary.pieces), vocabulary.first_pieces
    classes, moves = _classes(table, [*vocabulary.pieces, *firsts.values()])
    # A token's class also depends on where it leads from BEGIN. The start of the byte automaton is state 2.
    from_begin = np.array([dict(move.T[:1].tolist()).get(2, 0) for move in moves])[classes]
    from_begin[list(firsts)] = from_begin[size:]
    pairs = np.stack([classes, from_begin], axis=1)[:size]
    pairs[[not piece for piece in vocabulary.pieces]] = 0
    pairs[vocabulary.end_ids] = len(moves), END if 2 in accepting else 0
    moves.append(np.array([[*accepting, END], [END] * (len(accepting) + 1)]))

    distinct, token_class = np.unique(pairs, axis=0, return_inverse=True)
    edges = []
    for number, (move, first) in enumerate(distinct.tolist()):
        own = np.append(moves[move], [[BEGIN], [first]], axis=1) if first else moves[move]
        edges.append(np.insert(own, 0, number, axis=0))
    if sum(each.shape[1] for each in edges) > MAX_EDGES:
        raise ValueError(
            f"it is too large: its automaton has over {MAX_EDGES:,} edges. Lower any maxLength or maxItems"
        )
    return Automaton(len(table), token_class.ravel(), np.concatenate(edges, axis=1))


def _byte_automaton(pattern: str) -> tuple[np.ndarray, list[int]]:
    """The next state [states, 256] after each byte, or 0 if there is none. Also the accepting states."""
    import outlines_core

    single_bytes = outlines_core.Vocabulary(256, {bytes([byte]): [byte] for byte in range(256)})
    # Without \z, it stops at the first alternative that matches. Without a first letter, it fails on an empty match.
    index = outlines_core.Index(rf"a(?:{pattern})\z", single_bytes)
    transitions = index.get_transitions()
    if len(transitions) > MAX_STATES:
        raise ValueError(f"it is too large: its automaton has over {MAX_STATES:,} states")
    start = transitions.pop(index.get_initial_state())[ord("a")]
    number = {state: i for i, state in enumerate(dict.fromkeys([start, *sorted(transitions)]), 2)}
    table = np.zeros((len(number) + 2, 257), np.int32)
    for state, targets in transitions.items():
        table[number[state], list(targets)] = [number.get(target, 0) for target in targets.values()]
    return table[:, :256], [number[state] for state in index.get_final_states()]


def _classes(table: np.ndarray, pieces: list[bytes]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each piece's class, and each class's moves [2, m]: the states in which it can stand, and those that follow."""
    states = np.arange(2, len(table), dtype=np.int32)
    moves = [np.empty((2, 0), np.int32), np.stack([states, states])]  # of a piece that fits nowhere, and of no bytes
    numbers = {move.tobytes(): number for number, move in enumerate(moves)}
    after: dict[tuple[int, int], int] = {}  # (a prefix's class, the next byte) -> their class
    classes = []
    for piece in pieces:
        number = 1
        for byte in piece:
            if (number, byte) not in after:
                move = np.stack([moves[number][0], table[moves[number][1], byte]])
                move = move[:, move[1] > 0]
                after[number, byte] = numbers.setdefault(move.tobytes(), len(moves))
                if len(numbers) > len(moves):
                    moves.append(move)
            number = after[number, byte]
        classes.append(number)
    return np.array(classes), moves


def main() -> None:
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    try:
        result: Automaton | str = compile_automaton(*pickle.load(sys.stdin.buffer))
    except Exception as error:  # the libraries raise many kinds
        result = str(error)[:300] or f"it needs over {MAX_MEMORY >> 30} GiB of memory"
        if "is incompatible with the regex" in result:
            result = "a part of a pattern matches nothing. In a schema, write quotes and line breaks outside [...]"
    pickle.dump(result, sys.stdout.buffer)
