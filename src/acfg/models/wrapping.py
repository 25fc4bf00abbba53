"""`wrap`: a user's own module or callable as a `Model`, even in the middle of training."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tokenizers
import torch
from torch import Tensor, nn

from acfg.models.checkpoint import files
from acfg.models.checkpoint.families import find_family
from acfg.models.checkpoint.tokenizer_files import ROLES, assemble, load_tokenizer
from acfg.models.foreign import Foreign
from acfg.models.model import Model
from acfg.models.runner import Pass
from acfg.models.tokenizer import Tokenizer
from acfg.util.checks import check_flag, check_integer
from acfg.util.fingerprint import fingerprint
from acfg.util.logs import log
from acfg.util.reading import read_json


def wrap(
    module_or_callable: Callable[[Tensor], Any],
    tokenizer: Any,
    mask_id: int | None = None,
    shift: bool = False,
    name: str | None = None,
    *,
    max_length: int | None = None,
    device: str | torch.device | None = None,
) -> Model:
    """A model from anything that maps ids [b, n] to logits [b, n, V], or to an object with such `.logits`.

    `tokenizer` is one of transformers or tokenizers, another model's, or a folder or name on the Hub. `shift` says that
    row i - 1 predicts position i, as in Dream. A module is used in place, with its weights and device at each call; its
    mode and gradients are left as they are. A bare callable gets its ids on `device`, by default the CPU.
    """
    if not callable(module_or_callable):
        raise ValueError(f"wrap takes a torch module or a callable, not {module_or_callable!r:.80}")
    check_flag("shift", shift)
    if mask_id is not None:
        check_integer("mask_id", mask_id, low=0)
    if max_length is not None:
        check_integer("max_length", max_length)
    config = getattr(module_or_callable, "config", None)
    family = find_family({"model_type": getattr(config, "model_type", None)})
    if family and family.shift and not shift:
        log.warning("%s predicts position i at row i - 1: pass shift=True, unless this module aligns them", family.name)
    if family and family.blockwise:
        log.warning("%s is block-causal, and a wrapped module is given no block mask: use acfg.load", family.name)
    mask_id = getattr(config, "mask_token_id", None) if mask_id is None else int(mask_id)
    ours = _tokenizer(tokenizer, mask_id)
    runner = Wrapped(module_or_callable, ours.mask_id, torch.device(device) if device else None, shift)
    limits = (getattr(config, key, None) for key in ("max_position_embeddings", "max_sequence_length"))
    return Model(
        name or str(getattr(module_or_callable, "__name__", type(module_or_callable).__name__)),
        runner,
        ours,
        family="wrapped",
        dtype=runner.weight.dtype,
        vocabulary=max(getattr(config, "vocab_size", None) or len(ours), ours.mask_id + 1),
        max_length=max_length or next(filter(None, limits), sys.maxsize),
    )


class Wrapped(Foreign):
    def __init__(self, call: Callable[[Tensor], Any], mask_id: int, device: torch.device | None, shift: bool) -> None:
        owner = getattr(call, "__self__", call)  # of a bound method, such as `module.forward`
        self.module = owner if isinstance(owner, nn.Module) else nn.Module()
        self.call, self.mask_id, self.shift, self.fixed_device = call, mask_id, shift, device

    @property
    def weight(self) -> Tensor:
        floating = (weight for weight in self.module.parameters() if weight.is_floating_point())
        return next(floating, torch.empty(0))

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.fixed_device or self.weight.device

    def trunk(self, passes: Sequence[Pass]) -> list[Tensor]:
        # What a module makes in inference mode and keeps, such as a rotary table, could not be trained through.
        with self._evaluating(), torch.inference_mode(False), torch.no_grad():
            return super().trunk(passes)

    def fingerprint(self) -> str | None:
        """Of the module's weights, attributes and code. A bare callable's weights could be anywhere."""
        if getattr(self.call, "__self__", self.call) is not self.module:
            return None
        with self._evaluating():
            return fingerprint([self.call, self.shift])

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        # Not by `eval()` and `train()`: some parts may be frozen in eval mode, and some modules merge weights there.
        training = [part for part in self.module.modules() if part.training]
        try:
            for part in training:
                part.training = False
            yield
        finally:
            for part in training:
                part.training = True


def _tokenizer(given: Any, mask_id: int | None) -> Tokenizer:
    if isinstance(given, Tokenizer):
        if mask_id not in (None, given.mask_id):
            raise ValueError(f"mask_id is {mask_id}, but this tokenizer's mask is {given.mask_id}")
        return given
    if isinstance(given, str | os.PathLike):
        folder = files.fetch(os.fspath(given), None, files.CONFIG + files.TOKENIZER, noun="tokenizer")
        config = read_json(folder / "config.json", optional=True)
        return load_tokenizer(folder, config if mask_id is None else config | {"mask_token_id": mask_id})
    backend = getattr(given, "backend_tokenizer", given)
    if not isinstance(backend, tokenizers.Tokenizer):
        raise ValueError(
            f"tokenizer must be a fast one of transformers, one of tokenizers, or a folder, not {given!r:.80}"
        )
    declared = {role: getattr(given, role, None) for role in ROLES}
    if mask_id is None and declared["mask_token"] is None:
        raise ValueError("mask_id is needed: the tokenizer does not say which token is its mask")
    own_copy = tokenizers.Tokenizer.from_str(backend.to_str())  # acfg changes its settings, and training needs them
    if mask_id == own_copy.get_vocab_size():  # a mask appended to the vocabulary, as MDLM's is
        own_copy.add_special_tokens(["<|acfg_mask|>"])
    template = getattr(given, "chat_template", None)
    return assemble("the tokenizer", [{"mask_token_id": mask_id}], own_copy, declared, template, {})
