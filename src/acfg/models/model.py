"""A loaded model: a runner with its tokenizer and limits."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acfg.errors import SettingError, TooLongError
from acfg.models.blocks import Grid
from acfg.models.domain import Domain
from acfg.models.runner import Pass, Runner
from acfg.models.tokenizer import Tokenizer
from acfg.settings import DIFFUSION_LENGTH, ENCODER_LENGTH
from acfg.util.checks import as_list, check_integer, is_ids
from acfg.util.logs import warn_once

MODEL_FILES = (".safetensors", ".json", ".txt", ".jinja", ".model", ".py")


class Source(NamedTuple):
    """What a model's weights were made from."""

    folder: Path
    adapter: str | None = None
    adapter_files: Sequence[Path] = ()
    quantize: str | None = None
    runs_code: bool = False  # whether the folder's Python files can matter
    tokenizer: Path | None = None  # the folder of a tokenizer that is not the checkpoint's own
    variant: str | None = None  # the `family` that the user gave
    stamps: tuple[tuple[Path, object], ...] = ()  # of its files, when it was loaded

    def stamped(self) -> "Source":
        folders = filter(None, (self.folder, self.tokenizer))
        files = [path for folder in folders for path in folder.iterdir() if path.suffix in MODEL_FILES]
        return self._replace(stamps=tuple((path, _stamp(path)) for path in (*files, *self.adapter_files)))

    def has_changed(self) -> bool:
        is_overtaken = {path for path, _ in self.stamps if path.suffix == ".safetensors"} < {
            *self.folder.glob("*.safetensors")
        }
        return is_overtaken or any(_stamp(path) != stamp for path, stamp in self.stamps)


def _stamp(path: Path) -> object:
    return ((status := path.stat()).st_size, status.st_mtime_ns, status.st_ino) if path.exists() else None


class Model:
    """What `acfg.load` and `acfg.wrap` return.

    It has a `name`, `family`, `dtype`, `mask_id`, `max_length`, `default_length` (of an answer) and `tokenizer`. Of the
    tokenizer, `encode`, `decode`, `encode_chat`, `prefix`, `suffix`, `mask_id`, `end_ids`, `is_chat` and `len()`
    are public.
    """

    def __init__(
        self,
        name: str,
        runner: Runner,
        tokenizer: Tokenizer,
        *,
        family: str,
        dtype: torch.dtype,
        vocabulary: int,
        max_length: int,
        encoder: bool = False,
        source: Source | None = None,
        domain: Domain | None = None,
    ) -> None:
        if tokenizer.mask_id >= vocabulary:
            raise ValueError(f"the mask id {tokenizer.mask_id} is beyond the model's {vocabulary} embeddings")
        self.name, self.family, self.tokenizer, self.mask_id = name, family, tokenizer, tokenizer.mask_id
        self.dtype, self.max_length = dtype, max_length
        self._domain = domain or Domain()
        usual_length = ENCODER_LENGTH if encoder and not tokenizer.is_chat else DIFFUSION_LENGTH
        self.default_length = self._domain.answer_length or usual_length
        self._runner, self._vocabulary = runner, vocabulary
        self._source = source and source.stamped()
        self._weak_prompt_limit: int | None = None  # a server's, on the tokens before the answer in a weak pass

    @property
    def device(self) -> torch.device:
        """Where its weights are."""
        return self._runner.device

    @property
    def block(self) -> int | None:
        """The block length that a block diffusion model was trained with. None for all others."""
        return self._runner.blockwise.size if self._runner.blockwise else None

    def __repr__(self) -> str:
        return f"<acfg.Model {self.name} ({self.family}, {self.device}, {self.dtype})>"

    @torch.no_grad()
    def logits(self, ids: Sequence[int] | Tensor, block: int | None = None) -> Tensor:
        """Unguided float32 logits [n, V] for ids [n]; row j predicts position j, for Dream too.

        A block diffusion model sees blocks of `block` tokens, by default its trained length, counted from position 0.
        """
        values = as_list(ids)
        if not is_ids(values) or not values:
            raise ValueError("ids must be one non-empty sequence of integers")
        check_ids(self, values)
        (rows,) = self._runner.trunk([Pass(torch.tensor(values), torch.arange(len(values)), grid=grid_of(self, block))])
        logits = self._runner.head(rows)
        if self._runner.shift and len(ids) > 1:
            logits[1] = logits[0]  # one row predicts both positions, so rounding must not tell them apart
        return logits


def runner_of(model: object) -> Runner:
    """The engine's only way into a model, beyond its public attributes."""
    if not isinstance(model, Model):
        raise ValueError(f"model must come from acfg.load or acfg.wrap, not {model!r:.80}")
    return model._runner


def with_template_kwargs(model: Model, given: Any) -> Model:
    """The same weights, with these variables for the chat template, such as `enable_thinking`."""
    if given is None or given == {}:
        return model
    is_plain = isinstance(given, Mapping) and all(isinstance(x, str | int | float | None) for x in given.values())
    if not is_plain or not all(isinstance(name, str) and name.isidentifier() for name in given):
        problem = f"must map names to text, numbers, true or false, not {given!r:.80}"
        raise SettingError(f"chat_template_kwargs {problem}", "chat_template_kwargs")
    if taken := [name for name in given if name in ("messages", "add_generation_prompt") or name.endswith("_token")]:
        raise SettingError(f"chat_template_kwargs cannot set {taken[0]:.80}", "chat_template_kwargs")
    runner_of(model)
    other = copy(model)
    other.tokenizer = model.tokenizer.with_template_kwargs(given)
    return other


def warn_of_unused_kwargs(model: Model) -> None:
    for name in model.tokenizer.template_kwargs:
        if not re.search(rf"\b{name}\b", model.tokenizer.template or ""):
            warn_once(f"{model.name} has no chat template that reads {name}, so that has no effect")


def grid_of(model: Model, block: int | None) -> Grid | None:
    """Its blocks from position 0, as in training."""
    if block is None:
        return Grid(model.block) if model.block else None
    check_integer("block", block)
    if model.block is None:
        raise SettingError(f"block applies here only to block diffusion models, and {model.name} is none", "block")
    return Grid(int(block))


def source_of(model: Model) -> Source | None:
    return model._source


def domain_of(model: Model) -> Domain:
    return model._domain


def capped_length(model: Model, ceiling: int) -> int:
    """A task's or a client's answer length is a ceiling. A model trained on shorter answers gets its own."""
    return min(ceiling, model._domain.answer_length or ceiling)


def encode_text(model: Model, text: str, is_prompt: bool = False) -> list[int]:
    ids = model.tokenizer.encode(text)
    check_readable(model, text, ids, is_prompt)
    return ids


def check_readable(model: Model, text: str, ids: Sequence[int], is_prompt: bool = False) -> None:
    """Refuses text, with these ids, that a model trained on one task cannot read."""
    if not model._domain.can_read(model.tokenizer, ids, is_prompt):
        shown = text if len(text) <= 80 else f"{text[:40]}...{text[-40:]}"
        raise ValueError(f"{model.name} cannot read {shown!r}: it reads only {model._domain.reads}")


def check_ids(model: Model, ids: Sequence[int]) -> None:
    check_fits(model, len(ids))
    check_vocabulary(model, ids)


def check_vocabulary(model: Model, ids: Sequence[int]) -> None:
    """Encoded text needs this too: a tokenizer may have more ids than the model has embeddings."""
    if not ids or 0 <= min(ids) <= max(ids) < model._vocabulary:
        return
    bad = min(ids) if min(ids) < 0 else max(ids)
    problem = f"id {bad} is outside the model's vocabulary of {model._vocabulary}"
    if 0 <= bad < len(model.tokenizer):
        token = model.tokenizer.piece(bad)
        problem += f": the tokenizer has it as {token!r}, but the weights have no embedding for it"
    raise ValueError(problem)


def check_same_vocabulary(model: Model, weak: Model) -> None:
    is_same = model.tokenizer.vocabulary_digest == weak.tokenizer.vocabulary_digest and model.mask_id == weak.mask_id
    if not is_same or weak._vocabulary < min(len(model.tokenizer), model._vocabulary):
        raise SettingError(
            f"the weak model {weak.name} does not have the vocabulary and mask of {model.name}", "weak_model"
        )


def check_cacheable(model: Model) -> None:
    if not model._runner.can_cache:
        cause = "it is wrapped, runs its checkpoint's own code, or is of a family that acfg lacks"
        raise SettingError(f"cache needs one of acfg's own networks, and {model.name} is not on one: {cause}", "cache")


def check_chat(model: Model, chat: bool | None, advice: str) -> None:
    """`chat` is the user's word on whether its template is to be used."""
    if chat is False:
        raise ValueError(f"a conversation needs the chat template, which --no-chat turns off: {advice}")
    if model.tokenizer.template is None:
        raise ValueError(f"{model.name} has no chat template: {advice}")
    if not chat and not model.tokenizer.is_chat:
        cause = f"{model.name} has no chat template that it was trained on, to judge by its vocabulary"
        raise ValueError(f"{cause}: if it has, pass --chat; otherwise {advice}")


def check_fits(model: Model, given: int, answer: int = 0) -> None:
    if given + answer > model.max_length:
        parts = f"a prompt of {given} tokens and an answer of {answer}" if answer else f"{given} tokens"
        raise TooLongError(f"the input is too long: {parts} exceed the model's limit of {model.max_length}")
    if (trained := model._domain.trained_length) and given + answer > trained:
        warn_once(f"{model.name} was trained on up to {trained:,} tokens, and its results on more may be poor")
