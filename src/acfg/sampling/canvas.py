"""What a sampler works on: one prompt with its answer. docs/own-sampler.md describes the interface."""

from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import torch
from torch import Generator, Tensor

from acfg.errors import as_list, is_ids
from acfg.models.model import Model
from acfg.sampling.answer import Settled, settle
from acfg.sampling.plan import Block, Plan, plan_blocks
from acfg.sampling.prediction import BEST, TOKEN, Prediction
from acfg.sampling.trace import History, TokenLogprobs
from acfg.settings import Settings
from acfg.util import seeds
from acfg.util.batching import tensor_of

MAX_CALLS = 100_000  # calls of a canvas's methods between two steps. This limit ends a loop that never yields


@dataclass(frozen=True, eq=False)
class Request:
    """What `Canvas.predict` returns. Yield it, alone or in a list, to get its `Prediction`."""

    ids: Tensor  # [n] the canvas when the request was made
    positions: Tensor  # [t]
    _canvas: "Canvas"
    _given: Tensor  # [n] bool
    _progress: float
    _seed: int
    _state: dict[Any, Any]
    _settings: Settings
    _after: Prediction | None


@dataclass
class SharedState:
    """What all forks of one canvas have in common."""

    model: Model
    plan: Plan
    committed_ids: list[int]  # from the answer's start, the tokens that can no longer change
    committed: Settled
    row: Mapping[str, Any]
    starts_in_reasoning: bool  # whether the prompt ends with `<think>`; only checked if there are stop strings
    committed_logprobs: Mapping[int, TokenLogprobs] | None = None  # by position, if they were requested
    predictions: Sequence[Prediction] = ()  # of the last step
    step: int = 0  # its number, from 0
    forks: int = 0  # the number of forks made so far
    calls: int = 0  # calls of canvas methods since the last step


class Canvas:
    """One prompt and its answer, which a sampler fills. Its tensors are on the CPU.

    It also has `mask_id`, `tokenizer`, `is_blockwise` (true on a block diffusion model), `has_noise` (true if a mask
    stands for a random token, as on DiffusionGemma) and the run's `settings`.
    """

    def __init__(self, shared: SharedState, span: slice, seed: int, history: History | None) -> None:
        self.mask_id, self.tokenizer, self.settings = shared.model.mask_id, shared.model.tokenizer, shared.plan.settings
        self.is_blockwise, self.has_noise = shared.plan.grid is not None, shared.model.runner.has_noise
        self._shared, self._span, self._history = shared, span, history  # the span is what the result reports
        self._seed, self._request_count, self._fork_count = seed, 0, 0
        self._inserts: tuple[tuple[int, int], ...] = ()  # the (position, count) of each `insert`
        # These are replaced and never changed in place, so forks and requests share them without copies.
        self._set_ids(shared.plan.ids, tensor_of(shared.plan.ids))
        self._given, self._state = self._ids != self.mask_id, dict[Any, Any]()  # the guidance's `view.state`
        self._set_blocks(shared.plan.blocks)

    @property
    def ids(self) -> Tensor:
        """[n] the whole sequence. Change it through `write`."""
        return self._ids

    @property
    def answer(self) -> Tensor:
        """The answer's positions, ascending."""
        return self._answer.clone()

    @property
    def length(self) -> int:
        """The answer's length. On a block diffusion model, `answer` may be longer, to complete the last block."""
        return int((self._answer < self._span.stop).sum())

    @property
    def masks(self) -> Tensor:
        """The answer's positions that hold a mask."""
        return self.masks_in(self._answer)

    def masks_in(self, positions: Any) -> Tensor:
        """The masked positions among `positions`."""
        self._check_use()
        return tensor_of([at for at in _as_integers("positions", positions) if self._tokens[at] == self.mask_id])

    @property
    def blocks(self) -> list[Block]:
        """The answer's blocks from left to right, as set by `block`, `steps` and `schedule`."""
        return [Block(block.positions.clone(), block.counts) for block in self._blocks]

    @cached_property
    def rng(self) -> Generator:
        """A CPU generator for this prompt, sample and fork."""
        return seeds.generator(self._seed, "sampler")

    @property
    def prompt(self) -> str:
        """The text before the answer."""
        return self.tokenizer.decode(self._ids[: self._answer[0]].tolist())

    @property
    def row(self) -> Mapping[str, Any]:
        """The fields of the prompt's input row or benchmark item, without its answer. Empty for a bare prompt."""
        return MappingProxyType(deepcopy(dict(self._shared.row)))

    @property
    def text(self) -> str:
        """The answer's text, up to its first mask, end token or stop string."""
        return self._settled().text

    @property
    def is_finished(self) -> bool:
        """Whether no mask is left before the answer's end, which an end token or stop string may set."""
        return self._settled().finish_reason is not None

    def predict(
        self, positions: Any = None, temperature: float | None = None, after: Prediction | None = None
    ) -> Request:
        """A request for the guided prediction at any of the answer's positions. By default, at its masks.

        `temperature` replaces the run's. A model with self-conditioning reads `after`, the block's last prediction.
        """
        self._check_use()
        wanted = self.masks if positions is None else tensor_of(self._checked_positions(positions))
        if (grid := self._shared.plan.grid) and grid.is_causal and len(wanted):
            start = grid.start_of(int(wanted.max()))
            if int(wanted.min()) < start or self.mask_id in self._tokens[:start]:
                raise ValueError("after a causal prefix, predict one of x.blocks at a time, from left to right")
            if self.has_noise and after is not None:
                block = list(range(start, min(grid.stop_of(start), len(self._tokens))))
                if not isinstance(after, Prediction) or after.positions.tolist() != block:
                    raise ValueError("`after` must be a prediction for all positions of this block, in their order")
        settings = self.settings if temperature is None else replace(self.settings, temperature=temperature)
        progress = sum(self._tokens[at] != self.mask_id for at in self._answer_set) / len(self._answer_set)
        seed = seeds.derive(self._seed, self._request_count)
        self._request_count += 1
        return Request(self._ids, wanted, self, self._given, progress, seed, self._state, settings, after)

    def write(self, positions: Any, tokens: Any) -> None:
        """Write tokens at answer positions (tensors, lists or ints). You may write a mask, or replace a token.

        Under a schema or pattern, a candidate that conflicts with a better one is drawn again. Other conflicts raise.
        """
        self._check_use()
        places, values = self._checked_positions(positions), _as_integers("tokens", tokens)
        values = values * len(places) if len(values) == 1 else values
        if len(values) != len(places):
            raise ValueError(f"write got {len(places)} positions and {len(values)} tokens")
        self._shared.model.check_vocabulary(values)
        self._check_not_committed(min(places, default=len(self._tokens)))
        written, redrawn = dict(zip(places, values, strict=True)), {}
        if not self._can_match(self._tokens_with(written)):
            redrawn = self._redraw_conflicts(written)
            written |= {at: int(row[TOKEN]) for at, row in redrawn.items()}
        if self._history:
            self._history.find_source(self._ids, self._shared.predictions)
            self._history.write(self._tokens, written, redrawn, self._shared.step)
        if written:
            ids = self._ids.index_put((tensor_of(list(written)),), tensor_of(list(written.values())))
            self._set_ids(self._tokens_with(written), ids)

    def insert(self, position: Any, count: Any) -> None:
        """Insert `count` masks before `position`. Later tokens move right."""
        self._check_use()
        (position,), (count,) = _as_integers("position", position), _as_integers("count", count)
        first, stop, span = int(self._answer[0]), int(self._answer[-1]) + 1, self._span
        if not first <= position <= stop or count < 0:
            raise ValueError(f"insert takes a position from {first} to {stop} and a count, not {position} and {count}")
        self._check_not_committed(position)
        self._shared.model.check_fits(len(self._ids) - len(self._answer), len(self._answer) + count)
        if not count:
            return

        def with_gap(values: Tensor, fill: int | bool) -> Tensor:
            return torch.cat([values[:position], values.new_full((count,), fill), values[position:]])

        ids = with_gap(self._ids, self.mask_id)
        self._set_ids(ids.tolist(), ids)
        self._given = with_gap(self._given, False)
        self._span = slice(span.start, max(span.stop, position) + count)
        self._inserts += ((position, count),)
        if not self._can_match(self._tokens):
            raise ValueError(f"after the insert at {position}, no answer matches the schema or pattern")
        answer = (~self._given).nonzero()[:, 0].tolist()
        self._set_blocks(plan_blocks(self._shared.model, answer, self._span, self.settings, self._shared.plan.grid))
        if self._history:
            self._history.insert(position, count, self.mask_id)

    def fork(self) -> "Canvas":
        """An independent copy, with its own random numbers."""
        self._check_use()
        self._fork_count += 1
        self._shared.forks += 1
        other = copy(self)
        other._seed = seeds.derive(self._seed, "fork", self._fork_count)
        other._history = self._history and replace(self._history, fork=self._shared.forks)
        vars(other).pop("rng", None)
        return other

    def commit(self) -> None:
        """Promise that the tokens before the first mask will not change, so that a stream can send them now."""
        ids, shared = self._tokens[self._span], self._shared
        if ids[: len(shared.committed_ids)] != shared.committed_ids:
            raise ValueError("this fork does not begin with the tokens that were committed")
        shared.committed_ids = ids[: ids.index(self.mask_id)] if self.mask_id in ids else ids
        shared.committed = self._settled()
        if self._history and self._history.top_logprobs is not None:
            shared.committed_logprobs = self._history.logprobs

    def _tokens_with(self, written: Mapping[int, int]) -> list[int]:
        tokens = list(self._tokens)
        for at, token in written.items():
            tokens[at] = token
        return tokens

    def _can_match(self, tokens: list[int]) -> bool:
        constraint = self._shared.plan.constraint
        return constraint is None or constraint.can_match(tokens[self._span])

    def _forbidden(self, tokens: list[int], positions: Tensor) -> Tensor:
        """[t, classes]. A position beyond the answer only completes a block, and takes end tokens like the last."""
        assert self._shared.plan.constraint
        classes = self._shared.plan.constraint.forbidden_classes(tokens[self._span])
        return classes[(positions - self._span.start).clamp_(max=len(classes) - 1)]

    def _redraw_conflicts(self, written: Mapping[int, int]) -> dict[int, list[float]]:
        """Each candidate fits alone. Take them best first, and return a new one for each that no longer fits."""
        constraint, redrawn = self._shared.plan.constraint, {}
        assert constraint
        candidates: dict[int, tuple[Any, Prediction]] = {}  # by position: the sort key, which ends with its row of p
        for p in sorted(self._shared.predictions, key=lambda p: p._ids.equal(self._ids)):  # this fork's own wins
            for key, at, values in zip(p._sort_keys(), p.positions.tolist(), p._rows, strict=True):
                if written.get(at) in (values[TOKEN], values[BEST]):
                    candidates[at] = key, p
        tokens = self._tokens_with({at: token for at, token in written.items() if at not in candidates})
        if not self._can_match(tokens):
            shown = {at: self.tokenizer.piece(token) for at, token in written.items() if at not in candidates}
            raise ValueError(f"after writing {shown!r:.120}, no answer matches the {constraint.name}")
        for at, (key, p) in sorted(candidates.items(), key=lambda each: each[1][0]):
            tokens[at], row = written[at], key[-1]
            if not self._can_match(tokens):
                forbidden = constraint.forbidden_tokens(self._forbidden(tokens, tensor_of([at])), p._model.device)
                redrawn[at] = p._redraw(row, forbidden, is_greedy=written[at] != p._rows[row][TOKEN])
                tokens[at] = int(redrawn[at][TOKEN])
        return redrawn

    def _set_ids(self, tokens: list[int], ids: Tensor) -> None:
        """Store the ids both as a list and as a tensor. Reading a few values is much faster from a list."""
        self._tokens, self._ids, self._ids_version = tokens, ids, ids._version
        self._cached_settled: Settled | None = None

    def _set_blocks(self, blocks: list[Block]) -> None:
        self._blocks, self._answer = blocks, torch.cat([block.positions for block in blocks])
        self._answer_set = frozenset(self._answer.tolist())

    def _settled(self) -> Settled:
        self._check_use()
        if self._cached_settled is None:
            ids, in_reasoning = self._tokens[self._span], self._shared.starts_in_reasoning
            self._cached_settled = settle(ids, self.tokenizer, self.settings, in_reasoning)
        return self._cached_settled

    def _checked_positions(self, positions: Any) -> list[int]:
        places = _as_integers("positions", positions)
        if not self._answer_set.issuperset(places):
            wrong = min(set(places) - self._answer_set)
            cause = "holds a prompt token" if 0 <= wrong < len(self._ids) else f"is outside the {len(self._ids)} tokens"
            raise ValueError(f"position {wrong} {cause}: positions count from the prompt's start, as in x.answer")
        return places

    def _check_not_committed(self, position: int) -> None:
        if position < self._span.start + len(self._shared.committed_ids):
            raise ValueError(f"position {position} was committed, so it cannot change")

    def _check_unchanged(self) -> None:
        if self._ids._version != self._ids_version:
            raise ValueError("x.ids was changed in place: use x.write(positions, tokens)")

    def _check_use(self) -> None:
        self._check_unchanged()
        self._shared.calls += 1
        if self._shared.calls > MAX_CALLS:
            raise ValueError(f"it made {MAX_CALLS:,} canvas calls without a step: is a `yield` missing from a loop?")


def _as_integers(name: str, given: Any) -> list[int]:
    if isinstance(given, Tensor) and given.dtype == torch.int64 and given.ndim == 1:
        return given.tolist()
    values = as_list(given)
    values = [as_list(value) for value in values] if isinstance(values, list | tuple | range) else [values]
    if not is_ids(values):
        raise ValueError(f"{name} must be whole numbers, as an int, a list or a 1-D tensor, not {given!r:.80}")
    return values
