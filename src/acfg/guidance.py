"""A guidance says which tokens the second pass hides. `predict.py` runs the passes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from math import ceil
from typing import Any

import torch
from torch import Tensor

from acfg import seeds
from acfg.checks import check_choice, check_number
from acfg.models.backbone import upload
from acfg.settings import GUIDANCES, MEASURES, RHO, SCALE, SCOPES


@dataclass(frozen=True)
class View:
    """What a guidance sees of one sequence at one step. Its tensors are on the model's device."""

    ids: Tensor  # [n]
    visible: Tensor  # [m] the positions in the guidance's scope that hold no mask, ascending
    doubt: Tensor  # [m] higher is less confident; empty unless the guidance names a measure
    progress: float  # the share of the answer that is revealed
    _seed: int

    @cached_property
    def rng(self) -> torch.Generator:
        """A CPU generator of this sequence and step."""
        return seeds.generator(self._seed, "guidance")


class Guidance(ABC):
    """Subclass this and write `hide`. Set `measure` to be told how unsure the model is of each token."""

    scale: float = SCALE
    scope: str = "all"
    measure: str | None = None

    def __init__(self, scale: float | None = None) -> None:
        if scale is not None:
            self.scale = scale

    @abstractmethod
    def hide(self, view: View) -> Tensor:
        """The positions (int64) to mask in the second pass. With none, there is no second pass."""

    def __post_init__(self) -> None:
        check_guidance(self)


@dataclass(frozen=True)
class Adaptive(Guidance):
    """A-CFG: hide the share `rho` of the visible tokens that the model is least sure of."""

    scale: float = SCALE
    rho: float = RHO
    scope: str = "all"
    measure: str = "max"

    def hide(self, view: View) -> Tensor:
        least_confident_first = view.doubt.argsort(descending=True, stable=True)
        return view.visible[least_confident_first[: _count(self.rho, len(view.visible))]]


@dataclass(frozen=True)
class Static(Guidance):
    """Standard classifier-free guidance: hide every given token."""

    scale: float = SCALE
    scope = "prompt"

    def hide(self, view: View) -> Tensor:
        return view.visible


@dataclass(frozen=True)
class RandomRemask(Guidance):
    """The control for `Adaptive`: hide as many tokens, drawn at random."""

    scale: float = SCALE
    rho: float = RHO
    scope: str = "all"

    def hide(self, view: View) -> Tensor:
        shuffled = torch.randperm(len(view.visible), generator=view.rng)
        return view.visible[upload(shuffled[: _count(self.rho, len(shuffled))], view.visible.device)]


BY_NAME: dict[str, Any] = {"static": Static, "adaptive": Adaptive, "random": RandomRemask}


def _count(rho: float, visible: int) -> int:
    # In floats, 0.07 * 100 is just above 7.
    return ceil(Fraction(str(rho)) * visible)


def has_effect(guidance: Guidance) -> bool:
    return guidance.scale != 0 and not (isinstance(guidance, Adaptive | RandomRemask) and guidance.rho == 0)


def check_guidance(guidance: object) -> None:
    if guidance is None:
        return
    if not isinstance(guidance, Guidance):
        raise ValueError(f"guidance must be None or a Guidance such as acfg.Adaptive(), not {guidance!r}")
    check_number("scale", guidance.scale)
    check_choice("scope", guidance.scope, SCOPES)
    if guidance.measure is not None or isinstance(guidance, Adaptive):
        check_choice("measure", guidance.measure, MEASURES)
    if isinstance(guidance, Adaptive | RandomRemask):
        check_number("rho", guidance.rho, high=1)


def options_of(name: str) -> list[str]:
    check_choice("guidance", name, GUIDANCES)
    return list(BY_NAME[name].__dataclass_fields__) if name in BY_NAME else []


def describe(guidance: Guidance | None) -> dict[str, Any]:
    """One of our guidances as plain data, with None for what does not apply."""
    name = next((name for name, kind in BY_NAME.items() if type(guidance) is kind), "none")
    options = {key: getattr(guidance, key) for key in options_of(name)}
    return {"guidance": name, **dict.fromkeys(options_of("adaptive")), **options}


def from_description(description: dict[str, Any]) -> Guidance | None:
    return from_name(description["guidance"], **{key: description[key] for key in options_of("adaptive")})


def from_name(name: str, **options: Any) -> Guidance | None:
    """The guidance that a command line describes. Options that are None keep their defaults."""
    known = options_of(name)
    options = {key: value for key, value in options.items() if value is not None}
    for key in options:
        if key not in known:
            raise ValueError(f"{key} does not apply to guidance {name!r}")
    return BY_NAME[name](**options) if name in BY_NAME else None


DEFAULT = Adaptive()
