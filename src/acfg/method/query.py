"""One sequence to predict in: what a guidance is shown of it, and the checks on what the guidance gives back."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from acfg.errors import GuidanceError, TooLongError
from acfg.method.cache import Cache
from acfg.method.guidance import NO_LAYERS, Guidance, Prompt, View, Weak, is_built_in
from acfg.models.blocks import Grid
from acfg.models.model import Model, check_cacheable, check_ids, check_same_vocabulary, runner_of
from acfg.models.network.skips import Skips
from acfg.models.runner import Runner
from acfg.util.batching import upload
from acfg.util.checks import as_list, is_ids


class Framing(NamedTuple):
    """How a sequence's prompt was made, so that a guidance can cut or replace it."""

    model: Model | None = None  # None for a bare callable, which has no tokenizer and no known limits
    lead: int = 0  # 1 if the sequence begins with a BOS or CLS token
    chat: bool = False
    encode: Callable[[Prompt], list[int]] | None = None  # frames another prompt in the same way
    is_known: bool = True  # False where the caller of `guided_logits` did not say what is given


@dataclass(eq=False)
class Query:
    """Its tensors are on the host, so that every shape is known without the device."""

    ids: Tensor  # [n]
    given: Tensor  # [n] bool: the prompt and its framing
    targets: Tensor  # [t] positions to predict
    guidances: Sequence[Guidance | None]
    seed: int
    progress: float = 0.0
    cond_cache: Cache | None = None
    weak_cache: Cache | None = None  # serves one guidance only
    framing: Framing = Framing()  # noqa: RUF009 (a tuple)
    doubts: dict[str, Tensor] | None = None  # measure -> [n], where the sequence keeps them from step to step
    lags: bool = False  # whether the guidance is shown those, and so need not wait for the conditional pass
    grid: Grid | None = None  # a block diffusion model's blocks

    @property
    def has_history(self) -> bool:
        """Whether it keeps anything from step to step, and so cannot stand in for another with the same tokens."""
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
        lead = min(self.framing.lead, start)
        prompt = (given, start) if self.framing.is_known else None
        private = prompt, self.framing.encode, runner.layers, self.targets
        return View(ids, visible, doubt, self.progress, self.seed, runner.mask_id, lead, *private)


def skips_of(weak: Weak) -> Skips:
    layers, attention = (set(map(int, as_list(indices))) for indices in (weak.skip_layers, weak.skip_attention))
    return Skips(tuple(sorted(layers)), tuple(sorted(layers | attention)))


def check_weak(x: Query, weak: Weak, guidance: Guidance, runner: Runner) -> None:
    name, mask_id = type(guidance).__name__, runner.mask_id

    def refuse(fault: str) -> GuidanceError:
        return GuidanceError(f"{name}.weaken {fault}", guidance)

    if not isinstance(weak, Weak):
        raise refuse(f"must return an acfg.Weak or None, not {weak!r:.80}")
    if not isinstance(weak.ids, Tensor) or weak.ids.dtype != torch.int64 or weak.ids.ndim != 1 or not len(weak.ids):
        raise refuse(f"must give its ids as a 1-D int64 tensor that is not empty, not {weak.ids!r:.80}")
    if not isinstance(weak.offset, Integral):
        raise refuse(f"must give its offset as a Python int, not {weak.offset!r:.80}")
    if weak.offset or len(weak.ids) != len(x.ids):
        masks = x.targets[x.ids[x.targets] == mask_id].tolist()
        if lost := [position for position in masks if not 0 <= position + weak.offset < len(weak.ids)]:
            raise refuse(f"gave {len(weak.ids)} ids at offset {weak.offset}, which leaves out the mask at {lost[0]}")
        if not is_built_in(guidance):
            is_mask = (weak.ids == mask_id).tolist()
            if sum(is_mask) >= len(masks) and not all(is_mask[position + weak.offset] for position in masks):
                raise refuse(f"moved the answer's masks, and its offset of {weak.offset} does not lead to them")
    if weak.model is not None:
        if not isinstance(weak.model, Model):
            raise refuse(f"must give a model from acfg.load or acfg.wrap, not {weak.model!r:.80}")
        if x.framing.model:
            check_same_vocabulary(x.framing.model, weak.model)
        elif weak.model.mask_id != mask_id:
            raise refuse(f"gave a model whose mask is {weak.model.mask_id}, not {mask_id}")
        if x.weak_cache and not x.grid:
            check_cacheable(weak.model)

    for field in ("skip_layers", "skip_attention"):
        indices = as_list(getattr(weak, field))
        if not isinstance(indices, Collection) or not is_ids(list(indices)):
            raise refuse(f"must give {field} as a list or range of layer indices, not {indices!r:.80}")
        if not len(indices):
            continue
        if (layers := (runner_of(weak.model) if weak.model else runner).layers) is None:
            raise refuse(f"gave {field}, but {NO_LAYERS}")
        if outside := [i for i in indices if not 0 <= i < layers]:
            raise refuse(f"gave {field} {outside[0]}, and the model's layers are 0 to {layers - 1}")

    limit, tokens = x.framing.model and x.framing.model._weak_prompt_limit, len(weak.ids) - int((~x.given).sum())
    if limit and tokens > limit and len(weak.ids) > len(x.ids) and not is_built_in(guidance):
        raise TooLongError(f"the weak pass of {name} is too long: {tokens} tokens exceed this server's {limit}")
    if model := weak.model or x.framing.model:
        if len(weak.ids) > model.max_length:
            raise TooLongError(
                f"the weak pass of {name} is too long: {len(weak.ids)} tokens exceed {model.name}'s limit of "
                f"{model.max_length}"
            )
        if not is_built_in(guidance):  # this makes the host wait for a GPU
            try:
                check_ids(model, weak.ids.tolist())
            except ValueError as error:
                raise refuse(f"gave ids that cannot run: {error}") from None
