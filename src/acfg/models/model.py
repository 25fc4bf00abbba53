"""A loaded model: a runner with its tokenizer and limits."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acfg.errors import SettingError, TooLongError, as_list, check_choice, check_integer, is_ids, warn_once
from acfg.models.runner import Grid, Pass, Runner
from acfg.models.tokenizer import Tokenizer
from acfg.settings import DIFFUSION_LENGTH, ENCODER_LENGTH

MODEL_FILES = (".safetensors", ".json", ".txt", ".jinja", ".model", ".py")


@dataclass(frozen=True)
class Domain:
    """The limits of a model that was trained on a single task, from the key `acfg` in its config.json."""

    answer_length: int | None = None  # the longest answer that it was trained on, in tokens
    trained_length: int | None = None  # the longest sequence that it was trained on, if it accepts longer ones
    prompt_pattern: str | None = None  # a regular expression that a prompt must match after encoding and decoding
    unknown_token_id: int | None = None  # the token for text that the model cannot read
    reads: str = "the prompts that it was trained on"  # describes the valid prompts in error messages
    held_out_puzzles: bool = False  # it was trained on our generated puzzles, so it is tested on the held-out ones

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Domain":
        for key in fields:
            check_choice("key under `acfg` in config.json", key, list(cls.__dataclass_fields__))
        for key in ("answer_length", "trained_length"):
            if fields.get(key) is not None:
                check_integer(f"config.json's {key}", fields[key])
        return cls(**fields)

    def can_read(self, tokenizer: Tokenizer, ids: Sequence[int], is_prompt: bool) -> bool:
        if self.unknown_token_id is not None and self.unknown_token_id in ids:
            return False
        if is_prompt and self.prompt_pattern:
            return re.fullmatch(self.prompt_pattern, tokenizer.decode(ids)) is not None
        return True


class Source(NamedTuple):
    """The files and options that a model was loaded from."""

    folder: Path
    adapter: str | None = None
    adapter_files: Sequence[Path] = ()
    quantize: str | None = None
    runs_code: bool = False  # whether the checkpoint's own Python code runs the network
    tokenizer: Path | None = None  # the folder of a tokenizer that is not the checkpoint's own
    variant: str | None = None  # the `family` that the user gave
    stamps: tuple[tuple[Path, object], ...] = ()  # each file's size, modification time and inode at loading

    def with_stamps(self) -> "Source":
        folders = filter(None, (self.folder, self.tokenizer))
        files = [path for folder in folders for path in folder.iterdir() if path.suffix in MODEL_FILES]
        return self._replace(stamps=tuple((path, _stamp(path)) for path in (*files, *self.adapter_files)))

    def has_changed(self) -> bool:
        loaded_weights = {path for path, _ in self.stamps if path.suffix == ".safetensors"}
        has_new_weights = loaded_weights < set(self.folder.glob("*.safetensors"))
        return has_new_weights or any(_stamp(path) != stamp for path, stamp in self.stamps)


def _stamp(path: Path) -> object:
    if not path.exists():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ino


class Model:
    """A model, as returned by `acfg.load` and `acfg.wrap`.

    It has a `name`, `family`, `dtype`, `mask_id`, `max_length`, `default_length` (of an answer) and `tokenizer`.
    The tokenizer offers `encode`, `decode`, `encode_chat`, `prefix`, `suffix`, `mask_id`, `end_ids`, `is_chat`
    and `len()`.
    """

    def __init__(
        self,
        name: str,
        runner: Runner,
        tokenizer: Tokenizer,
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
        self.domain = domain or Domain()
        usual_length = ENCODER_LENGTH if encoder and not tokenizer.is_chat else DIFFUSION_LENGTH
        self.default_length = self.domain.answer_length or usual_length
        self.runner, self.vocabulary = runner, vocabulary  # the runner is the engine's only access to the network
        if runner.blockwise:  # with block attention, no token could attend to a final separator
            tokenizer.suffix = tokenizer.scoring_suffix = []
        self.source = source and source.with_stamps()
        self.weak_prompt_limit: int | None = None  # a server's limit on an unconditional pass's prompt tokens

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.runner.device

    @property
    def block(self) -> int | None:
        """A block diffusion model's trained block length. None for other models."""
        return self.runner.blockwise.size if self.runner.blockwise else None

    def __repr__(self) -> str:
        return f"<acfg.Model {self.name} ({self.family}, {self.device}, {self.dtype})>"

    @torch.no_grad()
    def logits(self, ids: Sequence[int] | Tensor, block: int | None = None) -> Tensor:
        """Unguided float32 logits [n, V] for ids [n]; row j predicts position j, for Dream too.

        A block diffusion model uses blocks of `block` tokens, by default its trained length, counted from position 0.
        A model with a causal prefix reads all ids from left to right.
        """
        values = as_list(ids)
        if not is_ids(values) or not values:
            raise ValueError("ids must be one non-empty sequence of integers")
        self.check_ids(values)
        grid = self.grid(block, answer_start=len(values))
        (rows,) = self.runner.trunk([Pass(torch.tensor(values), torch.arange(len(values)), grid=grid)])
        logits = self.runner.head(rows)
        if self.runner.shift and len(ids) > 1:
            logits[1] = logits[0]  # one hidden state predicts both positions, so rounding must not make them differ
        return logits

    # The methods below are for the engine, and are not public.

    def with_template_kwargs(self, variables: Any) -> "Model":
        # A copy of the model that shares its weights, with extra chat template variables such as `enable_thinking`.
        if variables is None or variables == {}:
            return self
        plain = str | int | float | None
        is_flat = isinstance(variables, Mapping) and all(isinstance(value, plain) for value in variables.values())
        if not is_flat or not all(isinstance(name, str) and name.isidentifier() for name in variables):
            problem = f"must map names to text, numbers, true or false, not {variables!r:.80}"
            raise SettingError(f"chat_template_kwargs {problem}", "chat_template_kwargs")
        for name in variables:
            if name in ("messages", "add_generation_prompt") or name.endswith("_token"):
                raise SettingError(f"chat_template_kwargs cannot set {name:.80}", "chat_template_kwargs")
        other = copy(self)
        other.tokenizer = copy(self.tokenizer)
        other.tokenizer.template_kwargs = {**self.tokenizer.template_kwargs, **variables}
        return other

    def grid(self, block: int | None, answer_start: int = 0) -> Grid | None:
        # The grid as in training: from position 0, or from a causal prefix's end. None without block attention.
        if block is not None:
            check_integer("block", block)
        if self.block is None:
            if block is not None:
                cause = f"block applies here only to block diffusion models, and {self.name} is not one"
                raise SettingError(cause, "block")
            return None
        is_causal = self.runner.is_causal
        return Grid(int(block or self.block), answer_start if is_causal else None, is_causal)

    def capped_length(self, ceiling: int) -> int:
        # The answer length to use: `ceiling`, or less if the model was trained only on shorter answers.
        return min(ceiling, self.domain.answer_length or ceiling)

    def encode_text(self, text: str, is_prompt: bool = False) -> list[int]:
        ids = self.tokenizer.encode(text)
        self.check_readable(text, ids, is_prompt)
        return ids

    def check_template_kwargs(self) -> None:
        for name in self.tokenizer.template_kwargs:
            if not re.search(rf"\b{name}\b", self.tokenizer.template or ""):
                cause = f"{self.name} has no chat template that reads {name}: check the spelling, or leave it out"
                raise SettingError(cause, "chat_template_kwargs")

    def check_readable(self, text: str, ids: Sequence[int], is_prompt: bool = False) -> None:
        # Raise if a single-task model cannot read `text`, whose token ids are `ids`.
        if not self.domain.can_read(self.tokenizer, ids, is_prompt):
            shown = text if len(text) <= 80 else f"{text[:40]}...{text[-40:]}"
            raise ValueError(f"{self.name} cannot read {shown!r}: it reads only {self.domain.reads}")

    def check_ids(self, ids: Sequence[int]) -> None:
        self.check_fits(len(ids))
        self.check_vocabulary(ids)

    def check_vocabulary(self, ids: Sequence[int]) -> None:
        # Raise if an id has no embedding. Even encoded text can fail: a tokenizer may have more ids than the model.
        if not ids or 0 <= min(ids) <= max(ids) < self.vocabulary:
            return
        bad = min(ids) if min(ids) < 0 else max(ids)
        problem = f"id {bad} is outside the model's vocabulary of {self.vocabulary}"
        if 0 <= bad < len(self.tokenizer):
            token = self.tokenizer.piece(bad)
            problem += f": the tokenizer has it as {token!r}, but the weights have no embedding for it"
        raise ValueError(problem)

    def check_same_vocabulary(self, weak: "Model") -> None:
        is_same = self.tokenizer.vocabulary_digest == weak.tokenizer.vocabulary_digest and self.mask_id == weak.mask_id
        if not is_same or weak.vocabulary < min(len(self.tokenizer), self.vocabulary):
            cause = f"the weak model {weak.name} does not have the vocabulary and mask token of {self.name}"
            raise SettingError(cause, "weak_model")

    def check_cacheable(self) -> None:
        if not self.runner.can_cache:
            cause = "is wrapped, runs its checkpoint's own code, or belongs to a family that acfg does not implement"
            advice = "If its code is unchanged from a family that acfg implements, leave out --trust-remote-code"
            raise SettingError(f"cache needs one of acfg's own networks, and {self.name} {cause}. {advice}", "cache")

    def check_chat(self, chat: bool | None, advice: str) -> None:
        # Raise if the model cannot take a conversation. `chat` is the user's --chat or --no-chat, or None.
        if chat is False:
            raise ValueError(f"a conversation needs the chat template, which --no-chat turns off: {advice}")
        if self.tokenizer.template is None:
            raise ValueError(f"{self.name} has no chat template: {advice}")
        if not chat and not self.tokenizer.is_chat:
            cause = f"{self.name} has no chat template that it was trained on, judging by its vocabulary and name"
            raise ValueError(f"{cause}: if it is a chat model, pass --chat; otherwise {advice}")

    def check_fits(self, prompt: int, answer: int = 0) -> None:
        if prompt + answer > self.max_length:
            parts = f"a prompt of {prompt} tokens and an answer of {answer}" if answer else f"{prompt} tokens"
            raise TooLongError(f"the input is too long: {parts} exceed the model's limit of {self.max_length}")
        if (trained := self.domain.trained_length) and prompt + answer > trained:
            warn_once(
                f"{self.name} was trained on up to {trained:,} tokens, and its results on longer inputs may be poor"
            )


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise ValueError(f"model must come from acfg.load or acfg.wrap, not {model!r:.80}")
