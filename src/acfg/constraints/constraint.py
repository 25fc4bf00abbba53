"""Which tokens can still stand at each position of an answer, given its other tokens and its masks."""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from acfg.constraints.automaton import BEGIN, END, MAX_MEMORY, Automaton, Vocabulary
from acfg.errors import SettingError, missing_extra
from acfg.models.model import Model
from acfg.models.runner import Runner
from acfg.util.batching import upload

MAX_SECONDS = 10  # to compile
MAX_KEPT = 32  # compiled constraints, for each model
ANY = -1  # the class of a mask
States = bytes  # a set of states, with one byte for each state. Unlike an array, it can be a cache's key


class Constraint:
    def __init__(self, name: str, automaton: Automaton, mask_id: int) -> None:
        self.name, self.size = name, automaton.states
        self.token_class = automaton.token_class.tolist()
        self.token_class[mask_id] = ANY
        self.class_tensor = cache(lambda device: torch.from_numpy(automaton.token_class).to(device))
        classes, self.sources, self.targets = automaton.edges
        self.starts = np.searchsorted(classes, range(automaton.token_class.max() + 2))  # of each class's edges
        self.mask_edges = np.divmod(np.unique(self.sources * self.size + self.targets), self.size)
        self.begin, self.end = ((np.arange(self.size) == state).tobytes() for state in (BEGIN, END))
        # From one step to the next, most positions have the same sets.
        self._move = lru_cache(min(2**24 // self.size, 8192))(self._moved)

    def can_match(self, ids: Sequence[int]) -> bool:
        """Whether some filling of the answer's masks is a match, followed by at least one end token."""
        return bool(self._sweep(ids, True)[-1][END])

    def check_length(self, length: int) -> None:
        states, seen = self.begin, set()
        while not states[END] and states not in seen:
            seen.add(states)
            states = self._move(states, ANY, True)
        if not states[END]:
            raise SettingError(f"no text in this model's tokens matches the {self.name}", self.name)
        if length < len(seen):
            cause = f"the shortest match of the {self.name} takes {len(seen)} tokens, with its end token"
            raise SettingError(f"length {length} is too short: {cause}", "length")

    def forbidden_classes(self, ids: Sequence[int]) -> Tensor:
        """[n, classes] bool: the classes that leave no match at each position, whatever that position holds now."""
        before, after = self._as_bits(self._sweep(ids[:-1], True)), self._as_bits(self._sweep(ids[:0:-1], False)[::-1])
        # An edge can be taken at a position if the tokens before can reach its source, and those after fit its target.
        usable = before.take(self.sources, axis=0) & after.take(self.targets, axis=0)  # [edges, n / 64]
        has_edges = self.starts[:-1] < self.starts[1:]
        allowed = np.zeros((len(has_edges), usable.shape[1]), np.uint64)
        allowed[has_edges] = np.bitwise_or.reduceat(usable, self.starts[:-1][has_edges])
        return torch.from_numpy(np.unpackbits(allowed.view(np.uint8), axis=1, count=len(ids)).T == 0)

    def forbidden_tokens(self, classes: Tensor, device: torch.device) -> Tensor:
        """[t, V] bool on the device, from rows [t, classes] of `forbidden_classes`."""
        return upload(classes, device).gather(1, self.class_tensor(device).expand(len(classes), -1))

    def _sweep(self, ids: Sequence[int], is_forward: bool) -> list[States]:
        """The possible states before the tokens and after each: from the beginning on, or from the end back."""
        sets = [self.begin if is_forward else self.end]
        for token in ids:
            sets.append(self._move(sets[-1], self.token_class[token], is_forward))
        return sets

    def _moved(self, states: States, token_class: int, is_forward: bool) -> States:
        if token_class == ANY:
            sources, targets = self.mask_edges
        else:
            own = slice(*self.starts[token_class : token_class + 2])
            sources, targets = self.sources[own], self.targets[own]
        if not is_forward:
            sources, targets = targets, sources
        reached = np.zeros(self.size, bool)
        reached[targets[np.frombuffer(states, bool)[sources]]] = True
        return reached.tobytes()

    def _as_bits(self, sets: list[States]) -> np.ndarray:
        """[states, n / 64] uint64, with one bit for each position. So one operation serves 64 positions."""
        padded = b"".join([*sets, bytes(-len(sets) % 64 * self.size)])
        by_state = np.frombuffer(padded, bool).reshape(-1, self.size).T
        return np.packbits(np.ascontiguousarray(by_state), axis=1).view(np.uint64)


# What each model keeps from call to call: its vocabulary, and its constraints with the oldest first.
_compiled: WeakKeyDictionary[Runner, tuple[Vocabulary, dict[tuple[str, str], Constraint]]] = WeakKeyDictionary()


def is_compiled(model: Model, source: tuple[str, str]) -> bool:
    return model.runner in _compiled and source in _compiled[model.runner][1]


def constraint_for(model: Model, source: tuple[str, str]) -> Constraint:
    """`source` is the setting's name, regex or json_schema, and its text. Each is compiled once."""
    name, runner = source[0], model.runner
    if runner not in _compiled:
        if not all(map(find_spec, ("outlines_core", "jsonschema"))):
            raise missing_extra(name, "outlines-core and jsonschema", "structured")
        ends = [token for token in model.tokenizer.end_ids if token < model.vocabulary]
        if not ends:
            raise SettingError(f"{name} needs an end token, and {model.name} has none", name)
        _compiled[runner] = Vocabulary(*model.tokenizer.writable_pieces(model.vocabulary), ends), {}
    vocabulary, kept = _compiled[runner]
    if (constraint := kept.get(source)) is None:
        automaton = _compile(*source, vocabulary)
        if isinstance(automaton, str):
            raise SettingError(f"{name} is refused: {automaton}", name)
        kept[source] = constraint = Constraint(name, automaton, model.mask_id)
        for old in list(kept)[:-MAX_KEPT]:
            kept.pop(old, None)
    return constraint


def _compile(*arguments: Any) -> Automaton | str:
    """The automaton, or why there is none. A short pattern can take any time and memory, so another process tries."""
    command = [sys.executable, "-P", "-c", "from acfg.constraints.automaton import main; main()"]
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    variables = os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}  # NumPy reserves memory for each thread
    try:
        child = subprocess.run(
            command, input=pickle.dumps(arguments), capture_output=True, env=variables, timeout=MAX_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"it takes over {MAX_SECONDS} seconds to compile"
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2][-200:]
        return f"its compiler stopped ({cause}). It may use {MAX_MEMORY >> 30} GiB of memory"
    return pickle.loads(child.stdout)
