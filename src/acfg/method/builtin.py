"""The built-in guidances. To add one, write its class here and name it in BUILT_IN.

They reach the engine only through the public `View` and `Weak`, so they serve as examples. Only `_traits` is private.

A class's fields are its options. Flags, request fields, stored keys and labels are derived from them. torch is
imported inside the methods, since `acfg --help` reads this file.
"""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from math import ceil, floor
from typing import TYPE_CHECKING, Annotated, Any

from acfg.errors import as_list, check_choice, check_integer, check_number
from acfg.method.guidance import PLAIN, Guidance, Prompt, View, Weak, with_prompt
from acfg.settings import DEPTH, KEEP, MEASURES, RHO, SCALE, SCOPES
from acfg.util.rows import is_blank, is_shown, passages_of

if TYPE_CHECKING:
    from torch import Tensor

    from acfg.models.model import Model

# An option's type, its `--help` text, and the name of its flag if that differs from the field's name.
Scale = Annotated[float, "The guidance scale w; 0 is no guidance."]
Rho = Annotated[float, "The share of tokens to re-mask."]
Scope = Annotated[str, f"Which tokens may be re-masked: {' | '.join(SCOPES)}"]
Measure = Annotated[str, f"How a token's confidence is measured: {' | '.join(MEASURES)}"]
Interval = Annotated[Sequence[float] | None, "Guide only in this part of the denoising, such as 0,0.5."]
FinalScale = Annotated[float | None, "The scale changes linearly from --scale to this as the answer is unmasked."]
Plausibility = Annotated[float | None, "Exclude tokens whose unguided probability is below X times the largest."]
Keep = Annotated[int, "For short: how many tokens before the answer the unconditional pass keeps."]
Depth = Annotated[float, "For shallow: the share of the layers in which the unconditional pass has attention."]
OtherPrompt = Annotated[
    Prompt | None, "For negative: the prompt to steer away from, if a row has none.", "negative_prompt"
]
OtherModel = Annotated["Model", "For model: the weak model, as a folder or a name on the Hub.", "weak_model"]


@dataclass(frozen=True)
class Adaptive(Guidance):
    """A-CFG: re-mask the least confident share `rho` of the visible tokens."""

    scale: Scale = SCALE
    rho: Rho = RHO
    scope: Scope = "all"
    measure: Measure = "max"
    _: KW_ONLY
    interval: Interval = None
    final_scale: FinalScale = None
    plausibility: Plausibility = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("rho", self.rho, high=1)
        check_choice("measure", self.measure, MEASURES)

    def hide(self, view: View) -> "Tensor":
        least_confident_first = view.doubt.argsort(descending=True, stable=True)
        return view.visible[least_confident_first[: ceil(_exact_product(self.rho, len(view.visible)))]]


@dataclass(frozen=True)
class Static(Guidance):
    """Standard classifier-free guidance: mask the whole prompt."""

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
    """The control for `Adaptive`: re-mask as many tokens, at random."""

    scale: Scale = SCALE
    rho: Rho = RHO
    scope: Scope = "all"
    _: KW_ONLY
    interval: Interval = None
    final_scale: FinalScale = None
    plausibility: Plausibility = None
    _traits = PLAIN._replace(is_random=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("rho", self.rho, high=1)

    def hide(self, view: View) -> "Tensor":
        import torch

        shuffled = torch.randperm(len(view.visible), generator=view.rng)
        chosen = shuffled[: ceil(_exact_product(self.rho, len(shuffled)))]
        return view.visible[chosen.to(view.ids.device)]


@dataclass(frozen=True)
class ShortContext(Guidance):
    """The unconditional pass keeps only the last `keep` prompt tokens, so it is cheap.

    After coherence boosting (Malkin, Wang and Jojic, arXiv 2110.08294).
    """

    scale: Scale = SCALE
    keep: Keep = KEEP
    _: KW_ONLY
    interval: Interval = None
    final_scale: FinalScale = None
    plausibility: Plausibility = None
    scope = "prompt"

    def __post_init__(self) -> None:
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
    """The unconditional pass has attention only in the first `depth` of the layers.

    On acfg's own networks both passes share those layers, so it costs almost nothing. Related to DoLa
    (Chuang et al., arXiv 2309.03883) and perturbed-attention guidance (Ahn et al., arXiv 2403.17377).
    """

    scale: Scale = SCALE
    depth: Depth = DEPTH
    _: KW_ONLY
    interval: Interval = None
    final_scale: FinalScale = None
    plausibility: Plausibility = None
    _traits = PLAIN._replace(has_cheap_pass=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("depth", self.depth, high=1)

    def weaken(self, view: View) -> Weak | None:
        late = range(floor(_exact_product(self.depth, view.layers)), view.layers)
        return Weak(view.ids, skip_attention=late) if late else None


@dataclass(frozen=True)
class NegativePrompt(Guidance):
    """The unconditional pass uses another prompt: text, ids or chat messages. A row's `negative_prompt` wins."""

    prompt: OtherPrompt = None
    scale: Scale = SCALE
    _: KW_ONLY
    interval: Interval = None
    final_scale: FinalScale = None
    plausibility: Plausibility = None
    _traits = PLAIN._replace(reads_row=True)
    scope = "prompt"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "prompt", as_list(self.prompt))

    def weaken(self, view: View) -> Weak | None:
        own = view.row.get("negative_prompt")
        if (prompt := self.prompt if is_blank(own) else own) is None:
            raise ValueError("it needs negative_prompt, as an option or as a field of the row")
        return with_prompt(view, prompt)


@dataclass(frozen=True)
class Context(Guidance):
    """The unconditional pass has the prompt without the row's `context`: a text or a list of texts in the prompt.

    After context-aware decoding (Shi et al., arXiv 2305.14739).
    """

    scale: Scale = SCALE
    _: KW_ONLY
    interval: Interval = None
    final_scale: FinalScale = None
    plausibility: Plausibility = None
    _traits = PLAIN._replace(reads_row=True)
    scope, row_fields = "prompt", ("context",)

    def weaken(self, view: View) -> Weak | None:
        prompt: Any = view.prompt
        if prompt is None:
            raise ValueError("it needs the prompt as text or messages, with a context in its row")
        messages = [{"content": prompt}] if isinstance(prompt, str) else prompt
        for passage in sorted(passages_of(view.row), key=len, reverse=True):  # one may be a part of another
            if not is_shown(passage, view.prompt):
                raise ValueError(f"the context {passage!r:.80} is not in the prompt")
            # If it ends a line somewhere, its other occurrences are words of another sentence, such as the question.
            texts, ending_a_line = [each.get("content") or "" for each in messages], rf"(?m){re.escape(passage)}(?= *$)"
            place = ending_a_line if any(re.search(ending_a_line, text) for text in texts) else re.escape(passage)
            messages = [each | {"content": re.sub(place, "", text)} for each, text in zip(messages, texts, strict=True)]
        return with_prompt(view, messages[0]["content"] if isinstance(prompt, str) else messages)


@dataclass(frozen=True)
class WeakModel(Guidance):
    """The unconditional pass runs on another model with the same vocabulary, such as a base model.

    After contrastive decoding (Li et al., arXiv 2210.15097) and autoguidance (Karras et al., arXiv 2406.02507).
    """

    model: OtherModel
    scale: Scale = SCALE
    _: KW_ONLY
    interval: Interval = None
    final_scale: FinalScale = None
    plausibility: Plausibility = None

    def __post_init__(self) -> None:

        from acfg.models.model import check_model

        super().__post_init__()
        check_model(self.model)

    def weaken(self, view: View) -> Weak | None:
        return Weak(view.ids, model=self.model)


def _exact_product(share: float, total: int) -> Fraction:
    # In floats, 0.07 * 100 is just above 7.
    return Fraction(str(share)) * total


BUILT_IN: dict[str, type[Guidance]] = {
    "static": Static,
    "adaptive": Adaptive,
    "random": RandomRemask,
    "short": ShortContext,
    "shallow": Shallow,
    "negative": NegativePrompt,
    "context": Context,
    "model": WeakModel,
}
DEFAULT = Adaptive()
