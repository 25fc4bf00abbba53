"""The one place that calls a user's guidance: it names the culprit in errors, and checks what comes back."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakSet

from torch import Tensor

from acfg.errors import GuidanceError
from acfg.method.guidance import Guidance, View, Weak, is_built_in, overrides
from acfg.method.importing import use_neighbours_of
from acfg.models.memory import is_out_of_memory
from acfg.util.logs import log

KEEPS_STATE = (
    "%s changed its attribute %s during the run. One object serves all sequences of a batch, and `mix` runs after all "
    "of their `hide` calls. If `mix` reads that attribute, the results are wrong and depend on the batch size"
)
calls_in_progress: dict[object, float] = {}  # when each began, so that a server can tell that one hangs
_warned: WeakSet[type] = WeakSet()


@contextmanager
def running(code: object) -> Iterator[None]:
    """Surrounds a call of a user's code. Its errors become ours, and say whose code it was."""
    use_neighbours_of(code)
    calls_in_progress[call := object()] = time.monotonic()
    try:
        yield
    except Exception as error:
        if isinstance(error, GuidanceError) or is_out_of_memory(error):
            raise
        raise GuidanceError(f"{type(code).__name__} failed: {type(error).__name__}: {error}", code) from error
    except BaseException as error:  # sys.exit() ends a script as usual, but in a server only its own request
        vars(error)["guidance"] = code
        raise
    finally:
        del calls_in_progress[call]


def weaken(guidance: Guidance, view: View) -> Weak | None:
    if is_built_in(guidance):
        return guidance.weaken(view)
    with running(guidance), _watching_state(guidance):
        # A class from before this method existed may have a value of that name.
        return guidance.weaken(view) if callable(guidance.weaken) else Guidance.weaken(guidance, view)


def mix(guidance: Guidance, cond: Tensor, weak: Tensor, scale: float) -> Tensor:
    name = f"{type(guidance).__name__}.mix"
    with running(guidance), _watching_state(guidance):
        guided = guidance.mix(cond.clone(), weak, scale)  # it may work in place, and others read `cond` too
    if not isinstance(guided, Tensor) or guided.shape != cond.shape:
        found = list(guided.shape) if isinstance(guided, Tensor) else f"{guided!r:.80}"
        raise GuidanceError(f"{name} must return logits of shape {list(cond.shape)}, not {found}", guidance)
    if not guided.amax(-1).isfinite().all() and not cond.isnan().any():
        raise GuidanceError(f"{name} returned NaN or +inf, or ruled out every token", guidance)
    return guided.to(cond)


@contextmanager
def _watching_state(guidance: Guidance) -> Iterator[None]:
    kind = type(guidance)
    if kind in _warned or not overrides(guidance, "mix"):
        yield
        return
    before = _state(guidance)
    yield
    for name, parts in _state(guidance).items():
        if list(map(id, parts)) != list(map(id, before.get(name, []))):
            _warned.add(kind)
            log.warning(KEEPS_STATE, kind.__name__, name)
            return


def _state(guidance: Guidance) -> dict[str, list[Any]]:
    """Each attribute's value, followed by the values in it."""
    kind, state = type(guidance), {}
    for name in (*vars(kind), *vars(guidance)):
        if name.startswith("__") or isinstance(getattr(kind, name, None), property | cached_property):
            continue
        if not callable(value := getattr(guidance, name, None)):
            inner = value.values() if isinstance(value, dict) else value if isinstance(value, list | set) else ()
            state[name] = [value, *inner]
    return state
