"""Calls a user's guidance or sampler, checks what a guidance returns, and names the user's code in errors."""

import dis
import linecache
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from inspect import signature, unwrap
from itertools import islice
from numbers import Integral
from traceback import walk_tb
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from acfg.errors import GuidanceError, SamplerError, TooLongError
from acfg.method.guidance import CONTROLS, Guidance, View, Weak, has_weak_pass, is_built_in
from acfg.method.importing import activate_folder_of
from acfg.method.query import Query, check_weak, weaken_error
from acfg.method.reads import watching
from acfg.models import Model, check_ids
from acfg.models.memory import is_out_of_memory
from acfg.models.runner import Runner
from acfg.util.checks import is_library_file
from acfg.util.fingerprint import is_library

KEEPS_STATE = (
    "{} changes its attribute {} during the run, and reads it. One object serves all sequences of a batch, so the "
    "results would depend on the batch. For a value that is computed once, use functools.cached_property"
)
GuidanceErrors = dict[int, BaseException]  # by `id(guidance)`
calls_in_progress: dict[object, float] = {}  # each call's start time, so that the server can detect a hang
WRITING_METHODS = ("append", "extend", "add")
STATE_DEPTH, STATE_WIDTH = 4, 64  # limits of the search for changes inside an attribute's value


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
        name = getattr(code, "__name__", type(code).__name__)
        where = _users_line(error, get_generator(), getattr(code, "__code__", None))
        raise SamplerError(f"sampler {name} failed: {type(error).__name__}: {error}{where}") from error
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


def weaken(guidance: Guidance, x: Query, visible: Tensor, doubt: Tensor, runner: Runner) -> Weak | None:
    """The guidance's unconditional input, checked and with its ids on the host. None if it has no such pass."""
    if not has_weak_pass(guidance):
        return None
    if is_built_in(guidance):  # these run on the host, so they add no device operations per sequence
        if weak := guidance.weaken(x.view(visible, doubt, runner, x.ids.device)):
            check_weak(x, weak, guidance, runner)
        return weak
    with _calling_guidance(guidance):
        view = x.view(visible, doubt.clone(), runner, runner.device)
        weak = guidance.weaken(view)
        if weak is None:
            return None
        _check_types(weak, guidance)
        weak = replace(weak, ids=weak.ids.to("cpu", copy=True))
        _check_contents(x, weak, guidance, runner)
        return weak


def _check_types(weak: Weak, guidance: Guidance) -> None:
    error = partial(weaken_error, guidance)
    if not isinstance(weak, Weak):
        raise error(f"must return an acfg.Weak or None, not {weak!r:.80}")
    if not isinstance(weak.ids, Tensor) or weak.ids.dtype != torch.int64 or weak.ids.ndim != 1 or not len(weak.ids):
        raise error(f"must give its ids as a 1-D int64 tensor that is not empty, not {weak.ids!r:.80}")
    if not isinstance(weak.offset, Integral):
        raise error(f"must give its offset as a Python int, not {weak.offset!r:.80}")
    if not isinstance(weak.model, Model | None):
        raise error(f"must give a model from acfg.load or acfg.wrap, not {weak.model!r:.80}")


def _check_contents(x: Query, weak: Weak, guidance: Guidance, runner: Runner) -> None:
    """`check_weak`, and the checks that only a user's unconditional input needs."""
    main_model, ids = x.prompt_format.model, weak.ids.tolist()
    limit = main_model and main_model._weak_prompt_limit
    prompt_tokens = len(ids) - int((~x.given).sum())
    if limit and prompt_tokens > limit and len(ids) > len(x.ids):
        cause = f"{prompt_tokens} tokens exceed this server's {limit}"
        raise TooLongError(f"the unconditional pass of {type(guidance).__name__} is too long: {cause}")
    check_weak(x, weak, guidance, runner)
    if weak.offset or len(ids) != len(x.ids):
        masks = x.targets[x.ids[x.targets] == runner.mask_id].tolist()
        if ids.count(runner.mask_id) >= len(masks) and any(ids[at + weak.offset] != runner.mask_id for at in masks):
            raise weaken_error(guidance, f"moved the answer's masks, but not by its offset of {weak.offset}")
    if model := weak.model or main_model:
        try:
            check_ids(model, ids)
        except ValueError as error:
            raise weaken_error(guidance, f"gave ids that the model cannot read: {error}") from None


def mix(guidance: Guidance, cond: Tensor, weak: Tensor | None, scale: float, view: Callable[[], View]) -> Tensor:
    name, own_mix = f"{type(guidance).__name__}.mix", cast(Callable[..., Any], guidance.mix)
    with _calling_guidance(guidance):
        extra = {"view": view()} if "view" in signature(own_mix).parameters else {}
        # The user's `mix` may work in place, and other guidances read the same logits.
        guided = own_mix(cond.clone(), None if weak is None else weak.clone(), scale, **extra)
    if not isinstance(guided, Tensor) or guided.shape != cond.shape:
        found = list(guided.shape) if isinstance(guided, Tensor) else f"{guided!r:.80}"
        raise GuidanceError(f"{name} must return logits of shape {list(cond.shape)}, not {found}", guidance)
    if not guided.amax(-1).isfinite().all() and not cond.isnan().any():
        raise GuidanceError(f"{name} returned NaN or +inf, or ruled out every token", guidance)
    return guided.detach().to(cond)


@contextmanager
def _calling_guidance(guidance: Guidance) -> Iterator[None]:
    """Wrap a call of a user's guidance, and refuse one that keeps state. It may use `enable_grad`."""
    kind: Any = type(guidance)
    before = {name: list(_flatten(getattr(guidance, name, None), STATE_DEPTH)) for name in _attributes_read(kind)}
    with running(guidance), torch.inference_mode(False), torch.no_grad():
        yield
    for name, old in before.items():
        parts = list(_flatten(getattr(guidance, name, None), STATE_DEPTH))
        if len(parts) != len(old) or not all(map(_is_same, parts, old)):
            raise GuidanceError(KEEPS_STATE.format(kind.__name__, name), guidance)


@lru_cache
def _attributes_read(kind: type) -> list[str]:
    """The attributes that a step may read. One that is only appended to or counted up, such as a log, is not read."""
    names = ["hide", "weaken", "mix", *CONTROLS]
    for name in names:  # the list grows as methods name other methods
        members = [vars(base)[name] for base in kind.__mro__ if name in vars(base)]
        functions = [unwrap(getattr(member, "fget", member)) for member in members]
        codes = [each.__code__ for each in functions if isinstance(each, FunctionType)]
        for code in codes:
            codes += [part for part in code.co_consts if isinstance(part, CodeType)]
            steps = list(dis.get_instructions(code))
            for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
                is_write = before.opname == "COPY" or after.argval in WRITING_METHODS  # `+=` copies the object
                if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and not is_write and step.argval not in names:
                    names.append(step.argval)
    return [name for name in names if not isinstance(getattr(kind, name, None), property | cached_property)]


def _flatten(value: Any, depth: int) -> Iterator[Any]:
    if callable(value) or not depth:
        return
    yield value
    if isinstance(value, Tensor):
        yield 0 if value.is_inference() else value._version  # `_version` counts in-place changes
    elif isinstance(value, dict | list | set | tuple):
        yield len(value)
        for part in islice(value.values() if isinstance(value, dict) else value, STATE_WIDTH):
            yield from _flatten(part, depth - 1)
    elif hasattr(value, "__dict__") and (type(value) is SimpleNamespace or not is_library(type(value).__module__)):
        yield from _flatten(vars(value), depth)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (isinstance(one, int | float) and isinstance(other, int | float) and one == other)
