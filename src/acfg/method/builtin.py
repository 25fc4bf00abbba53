"""The built-in guidances. To add one, write its class here and name it in BUILT_IN.

They use only the public interface, so they are examples too. A class's fields are its options: flags, request
fields, stored keys and labels are derived from them. torch is imported late, since `acfg --help` reads this file.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from math import ceil, floor
from typing import TYPE_CHECKING, Annotated, Any

from acfg.method.guidance import Guidance, Prompt, View, Weak
from acfg.settings import DEPTH, KEEP, MEASURES, RHO, SCALE, SCOPES
from acfg.util.checks import as_list, check_choice, check_integer, check_number

if TYPE_CHECKING:
    from torch import Tensor

    from acfg.models import Model

# An option's type, its line in `--help`, and its flag's name where that is not its own.
Scale = Annotated[float, "The guidance scale w; 0 is no guidance."]
Rho = Annotated[float, "The share of tokens to re-mask."]
Scope = Annotated[str, f"What may be re-masked: {' | '.join(SCOPES)}"]
Measure = Annotated[str, f"A token's confidence: {' | '.join(MEASURES)}"]
Interval = Annotated[Sequence[float] | None, "Guide only in this part of the denoising, such as 0,0.5."]
FinalScale = Annotated[float | None, "The scale ramps from --scale to this as the answer is revealed."]
Plausibility = Annotated[float | None, "Choose no token whose unguided probability is below this times the largest."]
Keep = Annotated[int, "For short: the tokens before the answer that the weak pass keeps."]
Depth = Annotated[float, "For shallow: the share of the layers in which the weak pass has attention."]
OtherPrompt = Annotated[Prompt, "For negative: the prompt to steer away from.", "negative_prompt"]
OtherModel = Annotated["Model", "For model: the weak model, as a folder or a name on the Hub.", "weak_model"]


@dataclass(frozen=True)
class Adaptive(Guidance):
    """A-CFG: hide the share `rho` of the visible tokens that the model is least sure of."""

    scale: Scale = SCALE
    rho: Rho = RHO
    scope: Scope = "all"
    measure: Measure = "max"
    _: KW_ONLY
    interval: Interval = None
    final_scale: FinalScale = None
    plausibility: Plausibility = None

    def __post_init__(self, *_: Any) -> None:
        super().__post_init__()
        check_number("rho", self.rho, high=1)
        check_choice("measure", self.measure, MEASURES)

    def hide(self, view: View) -> "Tensor":
        least_confident_first = view.doubt.argsort(descending=True, stable=True)
        return view.visible[least_confident_first[: _count(self.rho, len(view.visible))]]


@dataclass(frozen=True)
class Static(Guidance):
    """Standard classifier-free guidance: hide every given token."""

    scale: Scale = SCALE
    _: KW_ONLY
    interval: Interval = None
    final_scale: FinalScale = None
    plausibility: Plausibility = None
    scope = "prompt"

    def hide(self, view: View) -> "Tensor":
        return view.visible


@dataclass(frozen=True)
class RandomRemask(Guidance):
    """The control for `Adaptive`: hide as many tokens, drawn at random."""

    scale: Scale = SCALE
    rho: Rho = RHO
    scope: Scope = "all"
    _: KW_ONLY
    interval: Interval = None
    final_scale: FinalScale = None
    plausibility: Plausibility = None

    def __post_init__(self, *_: Any) -> None:
        super().__post_init__()
        check_number("rho", self.rho, high=1)

    def hide(self, view: View) -> "Tensor":
        import torch

        shuffled = torch.randperm(len(view.visible), generator=view.rng)
        chosen = shuffled[: _count(self.rho, len(shuffled))]
        return view.visible[chosen.to(view.ids.device)]


@dataclass(frozen=True)
class ShortContext(Guidance):
    """The weak pass sees only the last `keep` tokens before the answer, and so costs only those rows.

    After coherence boosting (Malkin, Wang and Jojic, arXiv 2110.08294).
    """

    scale: Scale = SCALE
    keep: Keep = KEEP
    _: KW_ONLY
    interval: Interval = None
    final_scale: FinalScale = None
    plausibility: Plausibility = None
    scope = "prompt"

    def __post_init__(self, *_: Any) -> None:
        super().__post_init__()
        check_integer("keep", self.keep, low=0)

    def weaken(self, view: View) -> Weak | None:
        import torch

        cut = view.start - view.lead - self.keep
        if cut <= 0:
            return None
        return Weak(torch.cat([view.ids[: view.lead], view.ids[view.lead + cut :]]), offset=-cut)


@dataclass(frozen=True)
class Shallow(Guidance):
    """The weak pass has attention only in the first `depth` of the layers, which it shares with the conditional pass.

    Only the predicted rows go through the other layers again, so it costs almost nothing. Its relatives are DoLa
    (Chuang et al., arXiv 2309.03883) and perturbed-attention guidance (Ahn et al., arXiv 2403.17377).
    """

    scale: Scale = SCALE
    depth: Depth = DEPTH
    _: KW_ONLY
    interval: Interval = None
    final_scale: FinalScale = None
    plausibility: Plausibility = None

    def __post_init__(self, *_: Any) -> None:
        super().__post_init__()
        check_number("depth", self.depth, high=1)

    def weaken(self, view: View) -> Weak | None:
        late = range(floor(_share(self.depth, view.layers)), view.layers)
        return Weak(view.ids, skip_attention=late) if late else None


@dataclass(frozen=True)
class NegativePrompt(Guidance):
    """The weak pass sees the answer so far after another prompt: text, ids or chat messages."""

    prompt: OtherPrompt
    scale: Scale = SCALE
    _: KW_ONLY
    interval: Interval = None
    final_scale: FinalScale = None
    plausibility: Plausibility = None
    scope = "prompt"

    def __post_init__(self, *_: Any) -> None:
        super().__post_init__()
        object.__setattr__(self, "prompt", as_list(self.prompt))

    def weaken(self, view: View) -> Weak | None:
        import torch

        prompt = view.encode_prompt(self.prompt)
        return Weak(torch.cat([prompt, view.ids[view.start :]]), offset=len(prompt) - view.start)


@dataclass(frozen=True)
class WeakModel(Guidance):
    """The weak pass is the same sequence on another model with the same vocabulary, such as a tuned model's base.

    After contrastive decoding (Li et al., arXiv 2210.15097) and autoguidance (Karras et al., arXiv 2406.02507).
    """

    model: OtherModel
    scale: Scale = SCALE
    _: KW_ONLY
    interval: Interval = None
    final_scale: FinalScale = None
    plausibility: Plausibility = None

    def __post_init__(self, *_: Any) -> None:
        from acfg.models import runner_of

        super().__post_init__()
        runner_of(self.model)

    def weaken(self, view: View) -> Weak | None:
        return Weak(view.ids, model=self.model)


def _share(share: float, total: int) -> Fraction:
    # In floats, 0.07 * 100 is just above 7.
    return Fraction(str(share)) * total


def _count(rho: float, visible: int) -> int:
    return ceil(_share(rho, visible))


BUILT_IN: dict[str, type[Guidance]] = {
    "static": Static,
    "adaptive": Adaptive,
    "random": RandomRemask,
    "short": ShortContext,
    "shallow": Shallow,
    "negative": NegativePrompt,
    "model": WeakModel,
}
DEFAULT = Adaptive()
