"""The guidance interface: `Guidance`, `View` and `Weak`. `acfg --help` reads this file, so torch is imported late."""

from abc import ABC
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from acfg.errors import GuidanceError, SettingError, as_list, check_choice, check_number, is_ids
from acfg.settings import MAX_SCALE, MEASURES, SCALE, SCOPES
from acfg.util import seeds

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from acfg.models.model import Model


Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]  # text, ids or chat messages
BUILT_IN_MODULE = "acfg.method.builtin"
ARGUMENTS = "_acfg_arguments"  # the attribute that holds the constructor's arguments
CONTROLS = ("scale", "interval", "final_scale", "plausibility")  # the options that every guidance has
CANNOT_SKIP_LAYERS = (
    "this model's layers cannot be skipped. `shallow`, `skip_layers` and `skip_attention` work only on "
    "acfg's own networks, and on transformers' models in BERT's layout"
)


@dataclass(frozen=True)
class View:
    """One sequence at one step, as your guidance sees it. The tensors are copies on the model's device."""

    ids: "Tensor"  # [n]
    visible: "Tensor"  # [m] the unmasked positions in the guidance's scope, ascending
    doubt: "Tensor"  # [m] higher is less confident; empty unless the guidance sets `measure`
    progress: float  # the share of the answer that is unmasked
    _query: Any = field(repr=False)
    mask_id: int = 0
    lead: int = 0  # 1 if the sequence begins with a BOS or CLS token, else 0
    _cond: Any = field(default=None, repr=False)  # the conditional pass
    _state: dict[Any, Any] = field(default_factory=dict)  # before this call

    @property
    def layers(self) -> int:
        """The model's number of layers."""
        if self._cond.runner.layers is None:
            raise ValueError(CANNOT_SKIP_LAYERS)
        return self._cond.runner.layers

    @cached_property
    def positions(self) -> "Tensor":
        """[t] the positions being predicted, one for each row of the logits."""
        return self._copy(self._query.targets)

    @cached_property
    def logits(self) -> "Tensor":
        """[t, V] the conditional pass's float32 logits at `positions`. They are computed only if read."""
        return self._cond.logits().clone()

    @cached_property
    def given(self) -> "Tensor":
        """[n] bool: the prompt, with its special tokens."""
        return self._copy(self._query.known_given())

    @cached_property
    def start(self) -> int:
        """The answer's first position."""
        return int(self._query.known_given().cummin(0).values.sum())

    @property
    def prompt(self) -> Prompt | None:
        """The prompt's text or chat messages. None if it was given as ids, or is a text to infill."""
        return deepcopy(self._query.source.prompt)

    @cached_property
    def row(self) -> Mapping[str, Any]:
        """The fields of the prompt's input row or benchmark item, without its answer. Empty for a bare prompt."""
        return MappingProxyType(deepcopy(dict(self._query.source.row)))

    @cached_property
    def state(self) -> dict[Any, Any]:
        """This sequence's own dict, which lasts from step to step. A fork gets a copy, and a likelihood none."""
        return deepcopy(self._state)  # so that a step can be tried again

    @cached_property
    def rng(self) -> "Generator":
        """A CPU generator for this sequence and step."""
        return seeds.generator(self._query.seed, "guidance")

    def encode_prompt(self, prompt: Prompt) -> "Tensor":
        """Another prompt's ids, with the same special tokens or chat template as the real one."""
        import torch

        if (encode := self._query.source.encode) is None and not is_ids(as_list(prompt)):
            raise ValueError("a bare callable has no tokenizer: give the other prompt as ids, or use acfg.wrap")
        return self._copy(torch.tensor(encode(prompt) if encode else as_list(prompt), dtype=torch.int64))

    def _copy(self, tensor: "Tensor") -> "Tensor":
        return tensor.to(self.ids.device, copy=True, non_blocking=self.ids.is_cuda)


class Traits(NamedTuple):
    """What the engine may assume of a guidance. A built-in class declares them. Subclasses do not inherit them."""

    is_trusted: bool = False  # its input is valid and follows from its options: no checks, and a view on the CPU
    is_random: bool = True
    reads_row: bool = True
    has_cheap_pass: bool = False  # its unconditional pass has no attention of its own to cache, and little to save


PLAIN = Traits(is_trusted=True, is_random=False, reads_row=False)  # of no guidance, and most built-in ones


def traits(guidance: "Guidance | None") -> Traits:
    return getattr(guidance, "_traits", PLAIN) if guidance is None or is_built_in(guidance) else Traits()


@dataclass(frozen=True, eq=False)
class Weak:
    """The input of the unconditional pass. Position p of the sequence is p + offset in `ids`."""

    ids: "Tensor"  # [any length] int64
    offset: int = 0
    model: "Model | None" = None  # by default, the main model
    skip_layers: Collection[int] = ()  # counted from 0: layers to leave out
    skip_attention: Collection[int] = ()  # layers in which only the feed-forward part runs
    self_conditioning: bool = True  # False: a model that reads its last prediction does not get it


class Guidance(ABC):  # noqa: B024 (a subclass chooses which methods to write)
    """Define `hide` or `weaken` to make the unconditional input, and optionally `mix` to combine the two passes.

    A class with only `mix` has no unconditional pass. Set `measure` to get `view.doubt`.
    """

    scale: float = SCALE
    scope: str = "all"
    measure: str | None = None
    interval: Sequence[float] | None = None  # guide only in this range of `view.progress`
    final_scale: float | None = None  # the scale ramps to this as progress goes from 0 to 1
    plausibility: float | None = None  # excludes tokens whose unguided probability is below this times the largest
    row_fields: Sequence[str] = ()  # a row without one of these fields is refused before the run
    predicts_whole_answer: bool = False  # in generation, `view.positions` then has the unmasked answer tokens too

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        # A guidance's options are its constructor's arguments, which it may store under other names.
        self = super().__new__(cls)
        if cls.__module__ != BUILT_IN_MODULE:
            vars(self)[ARGUMENTS] = arguments, keywords
        return self

    def __init__(
        self,
        scale: float | None = None,
        *,
        interval: Sequence[float] | None = None,
        final_scale: float | None = None,
        plausibility: float | None = None,
    ) -> None:
        given = {"scale": scale, "interval": interval, "final_scale": final_scale, "plausibility": plausibility}
        vars(self).update({name: value for name, value in given.items() if value is not None})

    def hide(self, view: View) -> "Tensor":
        """The positions (int64) to mask in the unconditional pass. If empty, that pass is skipped."""
        raise NotImplementedError("Guidance.hide has no default")

    def weaken(self, view: View) -> Weak | None:
        """The unconditional input, or None to skip that pass. By default, the sequence with `hide`'s masks."""
        ids = view.ids.clone()  # `hide` may change `view.ids`
        hidden = self.hide(view)
        if not traits(self).is_trusted:
            _check_positions(self, hidden, len(ids))
        if not len(hidden):
            return None
        if view._cond.runner.has_noise and set(hidden.tolist()) == set(range(view.start)):
            return with_prompt(view, "")  # a model without a mask token gets an empty prompt instead
        return Weak(ids.index_fill_(0, hidden.to(ids.device), view.mask_id))

    def mix(self, cond: "Tensor", weak: "Tensor", scale: float) -> "Tensor":
        """The guided logits, from both passes' float32 logits [t, V] at the positions being predicted.

        Add a parameter named `view` to get the `View`. In a class with only `mix`, `weak` is None.
        """
        return default_mix(cond, weak, scale)

    def __str__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if value is not None and name != ARGUMENTS}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def __post_init__(self) -> None:
        check_guidance(self)
        if self.interval is not None:
            object.__setattr__(self, "interval", tuple(self.interval))


def with_prompt(view: View, prompt: Prompt) -> Weak:
    import torch

    ids = view.encode_prompt(prompt)
    return Weak(torch.cat([ids, view.ids[view.start :]]), offset=len(ids) - view.start)


def default_mix(cond: "Tensor", weak: "Tensor", scale: "float | Tensor") -> "Tensor":
    guided = cond + scale * (cond - weak)  # = U + (w + 1)(C - U)
    return cond.where(cond.isneginf() | weak.isneginf(), guided)  # a token at -inf in either pass stays unguided


def is_built_in(guidance: Guidance | None) -> bool:
    """Whether a run can store it by its name and options. A user's subclass of a built-in class is not built in."""
    return type(guidance).__module__ == BUILT_IN_MODULE


def overrides(guidance: Guidance | None, method: str) -> bool:
    own = getattr(guidance, method, None)
    return callable(own) and getattr(own, "__func__", None) is not getattr(Guidance, method)


def has_weak_pass(guidance: Guidance | None) -> bool:
    return overrides(guidance, "hide") or overrides(guidance, "weaken")


def _check_positions(guidance: Guidance, hidden: Any, length: int) -> None:
    import torch

    name = f"{type(guidance).__name__}.hide"
    if not isinstance(hidden, torch.Tensor) or hidden.dtype != torch.int64 or hidden.ndim != 1:
        raise GuidanceError(f"{name} must return positions, as a 1-D int64 tensor, not {hidden!r:.80}", guidance)
    if outside := hidden[(hidden < -length) | (hidden >= length)].tolist():
        raise GuidanceError(f"{name} returned position {outside[0]}, in a sequence of {length} tokens", guidance)


def check_guidance(guidance: object) -> None:
    if guidance is None:
        return
    if not isinstance(guidance, Guidance):
        raise ValueError(f"guidance must be None or a Guidance such as acfg.Adaptive(), not {guidance!r}")
    if not has_weak_pass(guidance) and not overrides(guidance, "mix"):
        raise GuidanceError(f"{type(guidance).__name__} needs a method `hide` or `weaken`, or `mix`", guidance)
    check_number("scale", guidance.scale, high=MAX_SCALE)
    check_choice("scope", guidance.scope, SCOPES)
    if guidance.measure is not None:
        check_choice("measure", guidance.measure, MEASURES)
    if guidance.final_scale is not None:
        check_number("final_scale", guidance.final_scale, high=MAX_SCALE)
    if guidance.plausibility is not None:
        check_number("plausibility", guidance.plausibility, high=1)
    if (interval := guidance.interval) is not None:
        if not isinstance(interval, tuple | list) or len(interval) != 2:
            raise SettingError(f"interval must be two numbers, a start and an end, not {interval!r:.80}", "interval")
        for end in interval:
            check_number("interval", end, high=1)
        if interval[0] >= interval[1]:
            raise SettingError(f"interval must start before it ends, but is {interval!r}", "interval")


def scale_at(guidance: Guidance | None, progress: float | None) -> float:
    """The scale when the share `progress` of the answer is unmasked. For None, the largest scale of any step."""
    if guidance is None:
        return 0
    if progress is None:
        return max(guidance.scale, guidance.final_scale or 0)
    start, stop = guidance.interval or (0, 1)
    if progress < start or (progress >= stop and stop < 1):
        return 0
    if guidance.final_scale is None:
        return guidance.scale
    return guidance.scale + (guidance.final_scale - guidance.scale) * progress
