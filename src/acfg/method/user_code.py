"""Calls a user's guidance or sampler, checks what a guidance returns, and names the user's code in errors."""

import linecache
import time
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import contextmanager, suppress
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from inspect import signature
from numbers import Integral
from traceback import walk_tb
from types import CodeType
from typing import Any, TypeVar
from weakref import WeakSet, finalize

import torch
from torch import Tensor, nn

from acfg.errors import GuidanceError, SamplerError, TooLongError, as_list, is_ids
from acfg.method.guidance import CANNOT_SKIP_LAYERS, Guidance, View, Weak, has_weak_pass, traits
from acfg.method.importing import activate_folder_of, code_name
from acfg.method.passes import NotRunYet, Query, QueuedPass
from acfg.models.memory import is_out_of_memory
from acfg.models.model import Model
from acfg.models.runner import Runner
from acfg.util.fingerprint import fingerprint, is_library, is_library_file, watching

KEEPS_STATE = (
    "{} keeps state on itself, and its results depend on that. One object serves all sequences of a batch: "
    "keep state in view.state, and draw random numbers from view.rng"
)
State = dict[Any, Any]
GuidanceErrors = dict[int, BaseException]  # by `id(guidance)`
calls_in_progress: dict[object, float] = {}  # each call's start time, so that the server can detect a hang
_reading_logits: WeakSet[type] = WeakSet()  # the classes that have read `view.logits` in `hide` or `weaken`
_watches: dict[int, "_StateWatch"] = {}  # by `id(guidance)`
Result = TypeVar("Result")


@contextmanager
def running(code: object, get_generator: Callable[[], Any] = lambda: None) -> Iterator[None]:
    """Wrap a call of a guidance or a sampler, so that an error names it. A sampler's error also shows the user's line.

    `get_generator` returns a sampler's generator. If it yielded a bad value, the error shows the line of that `yield`.
    """
    activate_folder_of(code)
    try:
        with track_call(), watching(code):
            yield
    except Exception as error:
        if (isinstance(error, GuidanceError) and error.guidance is code) or is_out_of_memory(error):
            raise
        if isinstance(code, Guidance):
            raise GuidanceError(f"{type(code).__name__} failed: {type(error).__name__}: {error}", code) from error
        where = _users_line(error, get_generator(), getattr(code, "__code__", None))
        raise SamplerError(f"sampler {code_name(code)} failed: {type(error).__name__}: {error}{where}") from error
    except BaseException as error:  # sys.exit() ends a script as usual, but in a server it ends only its request
        vars(error)["guidance"] = code
        raise


@contextmanager
def track_call() -> Iterator[None]:
    """Record a call of a user's code in `calls_in_progress`."""
    calls_in_progress[call := object()] = time.monotonic()
    try:
        yield
    finally:
        del calls_in_progress[call]


def _users_line(error: BaseException, generator: Any, definition: CodeType | None) -> str:
    places = [(definition.co_filename, definition.co_firstlineno)] if definition else []
    while frame := getattr(generator, "gi_frame", None):
        places.append((frame.f_code.co_filename, frame.f_lineno))
        generator = generator.gi_yieldfrom
    places += [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    for file, line in reversed(places):
        if not is_library_file(file):
            return f"\n  {file}, line {line}: {linecache.getline(file, line).strip()}"
    return ""


@contextmanager
def collect_errors(errors: GuidanceErrors | None) -> Iterator[None]:
    """Store a guidance's error in `errors` instead of raising it. If `errors` is None, the error is raised."""
    try:
        yield
    except (GuidanceError, SystemExit) as error:
        if errors is None or (guidance := getattr(error, "guidance", None)) is None:
            raise
        errors.setdefault(id(guidance), error)


def weaken(guidance: Guidance, x: Query, cond: QueuedPass) -> Generator[None, None, tuple[Weak | None, State]]:
    """The guidance's unconditional input, checked and with its ids on the host, and its new state.

    Yields first if the guidance needs the result of the conditional pass.
    """
    if not has_weak_pass(guidance):
        return None, x.state
    if traits(guidance).is_trusted:
        if weak := guidance.weaken(x.view(guidance, cond, x.state)):
            check_weak(x, weak, guidance, cond.runner)
        return weak, x.state

    def call(instance: Guidance) -> tuple[Weak | None, State]:
        weak = instance.weaken(view := x.view(guidance, cond, x.state))
        if weak is not None:
            weak = _check_users_weak(x, weak, guidance, cond.runner)
        return weak, vars(view).get("state", x.state)

    if not cond.has_run:
        with suppress(NotRunYet):
            if type(guidance) not in _reading_logits:
                return _call_guidance(guidance, call)
        _reading_logits.add(type(guidance))
        yield
    return _call_guidance(guidance, call)


def check_weak(x: Query, weak: Weak, guidance: Guidance, runner: Runner) -> None:
    """Check that any guidance's unconditional input fits the query and the model."""
    mask_id, error = runner.mask_id, partial(_weaken_error, guidance)
    if weak.offset or len(weak.ids) != len(x.ids):
        masks = x.targets[x.ids[x.targets] == mask_id].tolist()
        if lost := [position for position in masks if not 0 <= position + weak.offset < len(weak.ids)]:
            raise error(f"gave {len(weak.ids)} ids at offset {weak.offset}, which leaves out the mask at {lost[0]}")
    if x.grid and x.grid.is_causal:
        prefix = x.grid.final_tokens(len(x.ids))
        if x.given.any() and int(x.given.sum()) + weak.offset < 1:
            raise error("left no token before the answer, from which a causal prefix could predict it")
        if prefix < len(x.ids) and len(weak.ids) != len(x.ids) + weak.offset:
            raise error("changed the answer's length, but after a causal prefix the last block must stay the last")
        if runner.has_noise and (weak.ids[: prefix + weak.offset] == mask_id).sum() > (x.ids[:prefix] == mask_id).sum():
            raise error("hid a part of the prompt or of a finished block, but this model reads no noise there")
    if weak.model is not None:
        other = weak.model.runner
        if other.is_causal != runner.is_causal or other.has_noise or runner.has_noise:
            raise error("gave a weak model, which works with a causal prefix only if both are Nemotron-Labs-Diffusion")
        if x.source.model:
            x.source.model.check_same_vocabulary(weak.model)
        elif weak.model.mask_id != mask_id:
            raise error(f"gave a model whose mask is {weak.model.mask_id}, not {mask_id}")
        if x.weak_cache and not x.grid:
            weak.model.check_cacheable()

    for name in ("skip_layers", "skip_attention"):
        indices = as_list(getattr(weak, name))
        if not isinstance(indices, Collection) or not is_ids(list(indices)):
            raise error(f"must give {name} as a list or range of layer indices, not {indices!r:.80}")
        if not len(indices):
            continue
        layers = (weak.model.runner if weak.model else runner).layers
        if layers is None:
            raise error(f"gave {name}, but {CANNOT_SKIP_LAYERS}")
        if outside := [i for i in indices if not 0 <= i < layers]:
            raise error(f"gave {name} {outside[0]}, but the model's layers are 0 to {layers - 1}")

    model = weak.model or x.source.model
    if model and len(weak.ids) > model.max_length:
        cause = f"{len(weak.ids)} tokens exceed {model.name}'s limit of {model.max_length}"
        raise TooLongError(f"the unconditional pass of {type(guidance).__name__} is too long: {cause}")


def _check_users_weak(x: Query, weak: Weak, guidance: Guidance, runner: Runner) -> Weak:
    """`check_weak`, and the checks that only a user's input needs. Returns it with a copy of its ids on the host."""
    error, main_model = partial(_weaken_error, guidance), x.source.model
    if not isinstance(weak, Weak):
        raise error(f"must return an acfg.Weak or None, not {weak!r:.80}")
    if not isinstance(weak.ids, Tensor) or weak.ids.dtype != torch.int64 or weak.ids.ndim != 1 or not len(weak.ids):
        raise error(f"must give its ids as a 1-D int64 tensor that is not empty, not {weak.ids!r:.80}")
    if not isinstance(weak.offset, Integral):
        raise error(f"must give its offset as a Python int, not {weak.offset!r:.80}")
    if not isinstance(weak.model, Model | None):
        raise error(f"must give a model from acfg.load or acfg.wrap, not {weak.model!r:.80}")

    weak = replace(weak, ids=weak.ids.to("cpu", copy=True))
    ids, limit = weak.ids.tolist(), main_model and main_model.weak_prompt_limit
    prompt_tokens = len(ids) - int((~x.given).sum())
    if limit and prompt_tokens > limit and len(ids) > len(x.ids):
        cause = f"{prompt_tokens} tokens exceed this server's {limit}"
        raise TooLongError(f"the unconditional pass of {type(guidance).__name__} is too long: {cause}")
    check_weak(x, weak, guidance, runner)
    if weak.offset or len(ids) != len(x.ids):
        masks = x.targets[x.ids[x.targets] == runner.mask_id].tolist()
        if ids.count(runner.mask_id) >= len(masks) and any(ids[at + weak.offset] != runner.mask_id for at in masks):
            raise error(f"moved the answer's masks, but not by its offset of {weak.offset}")
    if model := weak.model or main_model:
        try:
            model.check_ids(ids)
        except ValueError as problem:
            raise error(f"gave ids that the model cannot read: {problem}") from None
    return weak


def _weaken_error(guidance: Guidance, cause: str) -> GuidanceError:
    return GuidanceError(f"{type(guidance).__name__}.weaken {cause}", guidance)


def mix(
    guidance: Guidance, cond: Tensor, weak: Tensor | None, scale: float, view: Callable[[], View]
) -> tuple[Tensor, State | None]:
    """The guided logits, and the guidance's state if `mix` used it."""

    def call(instance: Any) -> tuple[Tensor, State | None]:
        extra = {"view": view()} if "view" in signature(instance.mix).parameters else {}
        # The user's `mix` may work in place, and other guidances read the same logits.
        guided = instance.mix(cond.clone(), None if weak is None else weak.clone(), scale, **extra)
        return guided, vars(extra["view"]).get("state") if extra else None

    name, (guided, state) = f"{type(guidance).__name__}.mix", _call_guidance(guidance, call)
    if not isinstance(guided, Tensor) or guided.shape != cond.shape:
        found = list(guided.shape) if isinstance(guided, Tensor) else f"{guided!r:.80}"
        raise GuidanceError(f"{name} must return logits of shape {list(cond.shape)}, not {found}", guidance)
    if not guided.amax(-1).isfinite().all() and not cond.isnan().any():
        raise GuidanceError(f"{name} returned NaN or +inf, or ruled out every token", guidance)
    return guided.detach().to(cond), state


def _call_guidance(guidance: Guidance, call: Callable[[Guidance], tuple[Result, Any]]) -> tuple[Result, Any]:
    """Call a user's guidance, and refuse it if state on the object changes the result. It may use `enable_grad`."""
    with running(guidance), torch.inference_mode(False), torch.no_grad():
        result = call(guidance)
        earlier = _watches.setdefault(id(guidance), _StateWatch()).earlier_copy(guidance)
        if earlier and _digest(call(earlier)[0], {}) != _digest(result[0], {}):
            raise GuidanceError(KEEPS_STATE.format(type(guidance).__name__), guidance)
    return result


class _StateWatch:
    """Notices that a guidance has changed itself. That is harmless for a log or a cache, so its results decide."""

    calls = 0

    def earlier_copy(self, guidance: Guidance) -> Guidance | None:
        """A copy of the guidance as it was after its first call, if it has changed since. Checks soon become rare."""
        self.calls += 1
        if self.calls > 16 and self.calls % 2 ** (self.calls.bit_length() - 2):
            return None
        owners = (*(base for base in type(guidance).__mro__[::-1] if not is_library(base.__module__)), guidance)
        own = {name: value for owner in owners for name, value in vars(owner).items() if not name.startswith("_abc")}
        state = {key: value for key, value in own.items() if not key.endswith("__") and not hasattr(value, "__get__")}
        models: dict[int, Any] = {}  # they are too large to copy
        now = _digest(state, models)
        if self.calls == 1:
            finalize(guidance, _watches.pop, id(guidance), None)
            self.digest, self.state = now, deepcopy(state, dict(models)) if now else {}
        if now == self.digest:
            return None
        vars(earlier := copy(guidance)).update(deepcopy(self.state, models))
        return earlier


def _digest(value: Any, models: dict[int, Any]) -> str | None:
    """Hash the value without the models in it, which are added to `models`."""
    return fingerprint(value, lambda x: id(models.setdefault(id(x), x)) if isinstance(x, Model | nn.Module) else None)
