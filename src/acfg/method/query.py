"""`Query`: a sequence and the positions to predict in it. Also checks that an unconditional input fits its query."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acfg.constraints.constraint import Constraint
from acfg.errors import GuidanceError, TooLongError
from acfg.method.cache import Cache
from acfg.method.guidance import CANNOT_SKIP_LAYERS, Guidance, Prompt, View, Weak, traits
from acfg.models.blocks import Grid, Noise
from acfg.models.model import Model, check_cacheable, check_same_vocabulary, runner_of
from acfg.models.network.architecture import Skips
from acfg.models.runner import Runner
from acfg.util.batching import upload
from acfg.util.checks import as_list, is_ids


class Source(NamedTuple):
    """Where a sequence's prompt came from, so that a guidance can cut or replace it."""

    model: Model | None = None  # None for a bare callable, which has no tokenizer and no known limits
    lead: int = 0  # 1 if the sequence begins with a BOS or CLS token
    encode: Callable[[Prompt], list[int]] | None = None  # adds the same special tokens or chat template
    prompt: Prompt | None = None
    row: Mapping[str, Any] = {}
    is_known: bool = True  # False if `guided_logits` was called without `given`


@dataclass(eq=False)
class Query:
    """A sequence to predict. Its tensors are on the host, so that shapes are known without waiting for the device."""

    ids: Tensor  # [n]
    given: Tensor  # [n] bool: the prompt, with its special tokens
    targets: Tensor  # [t] positions to predict
    seed: int = 0
    progress: float = 0.0
    source: Source = Source()  # noqa: RUF009 (a tuple)
    grid: Grid | None = None  # a block diffusion model's blocks
    state: dict[Any, Any] = field(default_factory=dict)  # the guidance's, after the last step
    noise: Noise | None = None
    constraint: Constraint | None = None
    forbidden: Tensor | None = (
        None  # [t, classes] bool: the constraint's token classes that cannot stand at each target
    )
    owner: object = None  # of the caches and doubts below. Only its queries can share a pass that uses them
    cond_cache: Cache | None = None
    weak_cache: Cache | None = None
    doubts: dict[str, Tensor] | None = None  # measure -> [n], if the sequence keeps them from step to step
    lags: bool = False  # under `weak_lag`: the guidance reads those doubts, and does not wait for the conditional pass
    reused_step: Any = None  # under `weak_every`: the earlier step whose C - U replaces the unconditional pass

    def visible(self, runner: Runner, scope: str) -> Tensor:
        """The positions that a guidance may mask."""
        visible = self.ids != runner.mask_id
        if scope != "all":
            visible &= self.given == (scope == "prompt")
        if self.grid and self.grid.is_causal:
            prefix = self.grid.final_tokens(len(self.ids))
            if prefix == len(self.ids):  # a next-token likelihood, whose answer must stay
                visible &= self.given
            if runner.has_noise and scope != "prompt":  # its encoder was not trained on noise
                visible[:prefix] = False
        return visible.nonzero()[:, 0]

    def forbidden_tokens(self, rows: slice, device: torch.device) -> Tensor | None:
        """[rows, V] bool, or None without a constraint."""
        if self.constraint is None or self.forbidden is None:
            return None
        return self.constraint.forbidden_tokens(self.forbidden[rows], device)

    def known_given(self) -> Tensor:
        if not self.source.is_known:
            raise ValueError("the guidance reads the prompt's positions, so guided_logits needs `given`")
        return self.given

    def view(self, guidance: Guidance, cond: Any, state: dict[Any, Any]) -> View:
        """`cond` is the query's conditional pass."""
        runner, doubts = cond.runner, cond.doubts.get(guidance.measure)
        visible = self.visible(runner, guidance.scope)
        tensors = self.ids.clone(), visible, torch.empty(0) if doubts is None else doubts[visible]
        ids, visible, doubt = tensors if traits(guidance).is_trusted else (upload(x, runner.device) for x in tensors)
        lead = self.source.lead and int(self.given[0])
        return View(ids, visible, doubt, self.progress, self, runner.mask_id, lead, cond, state)


def skips_of(weak: Weak) -> Skips:
    layers, attention = (set(map(int, as_list(indices))) for indices in (weak.skip_layers, weak.skip_attention))
    return Skips(tuple(sorted(layers)), tuple(sorted(layers | attention)))


def weaken_error(guidance: Guidance, cause: str) -> GuidanceError:
    return GuidanceError(f"{type(guidance).__name__}.weaken {cause}", guidance)


def check_weak(x: Query, weak: Weak, guidance: Guidance, runner: Runner) -> None:
    """Check that any guidance's unconditional input fits the query and the model. user_code.py has further checks."""
    mask_id, error = runner.mask_id, partial(weaken_error, guidance)
    if weak.offset or len(weak.ids) != len(x.ids):
        masks = x.targets[x.ids[x.targets] == mask_id].tolist()
        if lost := [position for position in masks if not 0 <= position + weak.offset < len(weak.ids)]:
            raise error(f"gave {len(weak.ids)} ids at offset {weak.offset}, which leaves out the mask at {lost[0]}")
    if runner.is_causal and x.given.any() and int(x.given.sum()) + weak.offset < 1:
        raise error("left no token before the answer, from which a causal prefix could predict it")
    if weak.model is not None:
        other = runner_of(weak.model)
        if other.is_causal != runner.is_causal or other.has_noise or runner.has_noise:
            raise error("gave a weak model, which works with a causal prefix only if both are Nemotron-Labs-Diffusion")
        if x.source.model:
            check_same_vocabulary(x.source.model, weak.model)
        elif weak.model.mask_id != mask_id:
            raise error(f"gave a model whose mask is {weak.model.mask_id}, not {mask_id}")
        if x.weak_cache and not x.grid:
            check_cacheable(weak.model)

    for name in ("skip_layers", "skip_attention"):
        indices = as_list(getattr(weak, name))
        if not isinstance(indices, Collection) or not is_ids(list(indices)):
            raise error(f"must give {name} as a list or range of layer indices, not {indices!r:.80}")
        if not len(indices):
            continue
        layers = (runner_of(weak.model) if weak.model else runner).layers
        if layers is None:
            raise error(f"gave {name}, but {CANNOT_SKIP_LAYERS}")
        if outside := [i for i in indices if not 0 <= i < layers]:
            raise error(f"gave {name} {outside[0]}, but the model's layers are 0 to {layers - 1}")

    model = weak.model or x.source.model
    if model and len(weak.ids) > model.max_length:
        raise TooLongError(
            f"the unconditional pass of {type(guidance).__name__} is too long: {len(weak.ids)} tokens exceed "
            f"{model.name}'s limit of {model.max_length}"
        )
