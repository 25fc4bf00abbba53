"""The one place that calls a user's guidance or sampler: it names the culprit in errors, and checks the results."""

import linecache
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from inspect import signature
from itertools import islice
from traceback import walk_tb
from types import CodeType
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import Tensor

from acfg.errors import GuidanceError, SamplerError
from acfg.method.guidance import CONTROLS, Guidance, View, Weak, has_weak_pass, is_built_in, overrides
from acfg.method.importing import use_neighbours_of
from acfg.method.query import Query, check_weak
from acfg.models.memory import is_out_of_memory
from acfg.models.runner import Runner
from acfg.util.libraries import is_library_file
from acfg.util.logs import log

KEEPS_STATE = (
    "%s changed its attribute %s during the run. One object serves all sequences of a batch, and `mix` runs after all "
    "of their `hide` calls. If `mix` reads that attribute, the results are wrong and depend on the batch size"
)
Faults = dict[int, BaseException]
calls_in_progress: dict[object, float] = {}  # when each began, so that a server can tell that one hangs
STATE_DEPTH, STATE_WIDTH = 4, 64  # how far into an attribute's value a change is looked for
_warned: WeakSet[type] = WeakSet()


@contextmanager
def running(code: object, paused: Callable[[], Any] = lambda: None) -> Iterator[None]:
    """Surrounds a call of a guidance or a sampler. An error names it, and shows the user's line that was running.

    `paused` gives a sampler's generator, whose last `yield` is that line if the error is in what it yielded.
    """
    use_neighbours_of(code)
    try:
        with watched():
            yield
    except Exception as error:
        if (isinstance(error, GuidanceError) and error.guidance is code) or is_out_of_memory(error):
            raise
        if isinstance(code, Guidance):
            raise GuidanceError(f"{type(code).__name__} failed: {type(error).__name__}: {error}", code) from error
        name = getattr(code, "__name__", type(code).__name__)
        where = _users_line(error, paused(), getattr(code, "__code__", None))
        raise SamplerError(f"sampler {name} failed: {type(error).__name__}: {error}{where}") from error
    except BaseException as error:  # sys.exit() ends a script as usual, but in a server only its own request
        vars(error)["guidance"] = code
        raise


@contextmanager
def watched() -> Iterator[None]:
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
def collecting(faults: Faults | None) -> Iterator[None]:
    """Keeps a guidance's fault in `faults`, under the guidance's `id`. With None it is raised."""
    try:
        yield
    except (GuidanceError, SystemExit) as error:
        if faults is None or (guidance := getattr(error, "guidance", None)) is None:
            raise
        faults.setdefault(id(guidance), error)


def weaken(guidance: Guidance, x: Query, visible: Tensor, doubt: Tensor, runner: Runner) -> Weak | None:
    """A checked weak input, with its ids on the host. A class with `mix` alone has none."""
    if not has_weak_pass(guidance):
        return None
    if is_built_in(guidance):  # these choose on the host, so that a sequence costs the device nothing
        if weak := guidance.weaken(x.view(visible, doubt, runner, x.ids.device)):
            check_weak(x, weak, guidance, runner)
        return weak
    with _calling(guidance):
        view = x.view(visible, doubt.clone(), runner, runner.device)
        # A class from before this method existed may have a value of that name.
        weak = guidance.weaken(view) if callable(guidance.weaken) else Guidance.weaken(guidance, view)
        if weak is None:
            return None
        check_weak(x, weak, guidance, runner)
        return replace(weak, ids=weak.ids.to("cpu", copy=True))


def mix(guidance: Guidance, cond: Tensor, weak: Tensor | None, scale: float, view: Callable[[], View]) -> Tensor:
    name, own_mix = f"{type(guidance).__name__}.mix", cast(Callable[..., Any], guidance.mix)
    with _calling(guidance):
        more = {"view": view()} if "view" in signature(own_mix).parameters else {}
        # It may work in place, and others read these too.
        guided = own_mix(cond.clone(), None if weak is None else weak.clone(), scale, **more)
    if not isinstance(guided, Tensor) or guided.shape != cond.shape:
        found = list(guided.shape) if isinstance(guided, Tensor) else f"{guided!r:.80}"
        raise GuidanceError(f"{name} must return logits of shape {list(cond.shape)}, not {found}", guidance)
    if not guided.amax(-1).isfinite().all() and not cond.isnan().any():
        raise GuidanceError(f"{name} returned NaN or +inf, or ruled out every token", guidance)
    return guided.detach().to(cond)


@contextmanager
def _calling(guidance: Guidance) -> Iterator[None]:
    """Gradients are off, and `torch.enable_grad()` turns them on."""
    kind = type(guidance)
    before = _state(guidance) if kind not in _warned else None
    with running(guidance), torch.inference_mode(False), torch.no_grad():
        yield
    if before is None:
        return
    for name, parts in _state(guidance).items():
        if len(parts) != len(old := before.get(name, [])) or not all(map(_is_same, parts, old)):
            _warned.add(kind)
            log.warning(KEEPS_STATE, kind.__name__, name)
            return


def _state(guidance: Guidance) -> dict[str, list[Any]]:
    """For each attribute that the mix may read, its value and the values in it."""
    kind, state = type(guidance), {}
    for name in (*vars(kind), *vars(guidance)) if overrides(guidance, "mix") else CONTROLS:
        if not name.startswith("__") and not isinstance(getattr(kind, name, None), property | cached_property):
            state[name] = list(_parts(getattr(guidance, name, None), STATE_DEPTH))
    return state


def _parts(value: Any, depth: int) -> Iterator[Any]:
    if callable(value) or not depth:
        return
    yield value
    if isinstance(value, Tensor):
        yield 0 if value.is_inference() else value._version  # which counts its changes in place
    elif isinstance(value, dict | list | set | tuple):
        yield len(value)
        for part in islice(value.values() if isinstance(value, dict) else value, STATE_WIDTH):
            yield from _parts(part, depth - 1)
    elif not type(value).__module__.startswith("acfg.") and hasattr(value, "__dict__"):
        yield from _parts(vars(value), depth)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (isinstance(one, int | float) and isinstance(other, int | float) and one == other)
