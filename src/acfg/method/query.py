"""`Query`: a sequence and the positions to predict in it. Also checks that an unconditional input fits its query."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from acfg.errors import GuidanceError, TooLongError
from acfg.method.cache import Cache
from acfg.method.guidance import CANNOT_SKIP_LAYERS, Guidance, Prompt, View, Weak
from acfg.models.blocks import Grid
from acfg.models.model import Model, check_cacheable, check_same_vocabulary, runner_of
from acfg.models.network.architecture import Skips
from acfg.models.runner import Runner
from acfg.util.batching import upload
from acfg.util.checks import as_list, is_ids


class PromptFormat(NamedTuple):
    """How a sequence's prompt was made, so that a guidance can cut or replace it."""

    model: Model | None = None  # None for a bare callable, which has no tokenizer and no known limits
    lead: int = 0  # 1 if the sequence begins with a BOS or CLS token
    chat: bool = False
    encode: Callable[[Prompt], list[int]] | None = None  # adds the same special tokens or chat template
    is_known: bool = True  # False if `guided_logits` was called without `given`


@dataclass(eq=False)
class Query:
    """A sequence to predict. Its tensors are on the host, so that shapes are known without waiting for the device."""

    ids: Tensor  # [n]
    given: Tensor  # [n] bool: the prompt, with its special tokens
    targets: Tensor  # [t] positions to predict
    guidances: Sequence[Guidance | None]
    seed: int
    progress: float = 0.0
    cond_cache: Cache | None = None
    weak_cache: Cache | None = None  # only for a query with one guidance
    prompt_format: PromptFormat = PromptFormat()  # noqa: RUF009 (a tuple)
    doubts: dict[str, Tensor] | None = None  # measure -> [n], if the sequence keeps them from step to step
    lags: bool = False  # under `weak_lag`: the guidance reads those doubts, and does not wait for the conditional pass
    grid: Grid | None = None  # a block diffusion model's blocks

    @property
    def has_state(self) -> bool:
        """Whether the query keeps caches or doubts between steps. If so, it cannot be merged with an equal query."""
        return any(kept is not None for kept in (self.doubts, self.cond_cache, self.weak_cache))

    def visible(self, mask_id: int, scope: str) -> Tensor:
        visible = self.ids != mask_id
        if scope != "all":
            visible &= self.given == (scope == "prompt")
        return visible.nonzero()[:, 0]

    def view(self, visible: Tensor, doubt: Tensor, runner: Runner, device: torch.device) -> View:
        ids, given, visible = (upload(tensor.clone(), device) for tensor in (self.ids, self.given, visible))
        doubt = upload(doubt, device)
        start = int(self.given.cummin(0).values.sum())
        lead = min(self.prompt_format.lead, start)
        prompt = (given, start) if self.prompt_format.is_known else None
        private = prompt, self.prompt_format.encode, runner.layers, self.targets
        return View(ids, visible, doubt, self.progress, self.seed, runner.mask_id, lead, *private)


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
    if weak.model is not None:
        if x.prompt_format.model:
            check_same_vocabulary(x.prompt_format.model, weak.model)
        elif weak.model.mask_id != mask_id:
            raise error(f"gave a model whose mask is {weak.model.mask_id}, not {mask_id}")
        if x.weak_cache and not x.grid:
            check_cacheable(weak.model)

    for field in ("skip_layers", "skip_attention"):
        indices = as_list(getattr(weak, field))
        if not isinstance(indices, Collection) or not is_ids(list(indices)):
            raise error(f"must give {field} as a list or range of layer indices, not {indices!r:.80}")
        if not len(indices):
            continue
        layers = (runner_of(weak.model) if weak.model else runner).layers
        if layers is None:
            raise error(f"gave {field}, but {CANNOT_SKIP_LAYERS}")
        if outside := [i for i in indices if not 0 <= i < layers]:
            raise error(f"gave {field} {outside[0]}, but the model's layers are 0 to {layers - 1}")

    model = weak.model or x.prompt_format.model
    if model and len(weak.ids) > model.max_length:
        raise TooLongError(
            f"the unconditional pass of {type(guidance).__name__} is too long: {len(weak.ids)} tokens exceed "
            f"{model.name}'s limit of {model.max_length}"
        )
