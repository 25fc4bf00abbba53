"""Runs any module or callable that maps ids to logits. `wrap` makes a `Model` of it, also during training."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from acfg.errors import check_flag, check_integer
from acfg.models.checkpoint import files
from acfg.models.checkpoint.families import find_family
from acfg.models.checkpoint.tokenizer_files import convert_tokenizer, load_tokenizer
from acfg.models.model import Model
from acfg.models.network.architecture import Skips
from acfg.models.network.attention import without_cudnn
from acfg.models.runner import Pass, Runner
from acfg.models.tokenizer import Tokenizer
from acfg.util import group_by
from acfg.util.batching import pack, upload
from acfg.util.fingerprint import fingerprint
from acfg.util.reading import read_json


@dataclass(eq=False)
class CallableRunner(Runner):
    """The logits serve as hidden states, and the head does nothing."""

    call: Callable[[Tensor], Any]
    mask_id: int
    device: torch.device
    shift: bool = False
    call_tokens: int = 1024
    can_cache, head_rows = False, 256

    @property
    def layers(self) -> int | None:  # type: ignore[override]
        return len(_bert_layers(self.call)) or None

    def head(self, rows: Tensor) -> Tensor:
        return rows.float()

    def active_parameters(self) -> int:
        module = getattr(self.call, "__self__", self.call)
        return sum(weight.numel() for weight in module.parameters()) if isinstance(module, nn.Module) else 0

    @without_cudnn()
    def trunk(self, passes: Sequence[Pass]) -> list[Tensor]:
        # Only sequences of equal length are batched, because some published models ignore the padding mask.
        results: dict[Pass, Tensor] = {}
        for (_, skips), group in sorted(group_by(passes, lambda work: (len(work.ids), work.skips)).items()):
            for batch in pack(group, lambda work: len(work.ids), self.call_tokens):
                with skipping(_bert_layers(self.call) if skips else [], skips, "attention.output.dense"):
                    logits = self._logits(torch.stack([upload(work.ids, self.device) for work in batch]))
                for work, rows in zip(batch, logits, strict=True):
                    results[work] = rows[upload(self.rows_for(work), rows.device)]
        return [results[work] for work in passes]

    def _logits(self, ids: Tensor) -> Tensor:
        try:
            output = self.call(ids)
        except IndexError as error:  # we may not know a wrapped module's vocabulary size, so ids are unchecked
            raise ValueError(
                f"the model raised IndexError ({error}) on {ids.shape[1]} tokens with ids up to {int(ids.max())}: "
                "check that it has an embedding for each of the tokenizer's ids, and for each position"
            ) from error
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != ids.shape:
            found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(f"the model must map ids {list(ids.shape)} to logits [b, n, V], but returned {found}")
        return logits


def _bert_layers(call: Any) -> list[nn.Module]:
    """The layers of a transformers model with BERT's layout, such as RoBERTa or ELECTRA. Empty for other models."""
    try:
        layers = list(getattr(call, "__self__", call).base_model.encoder.layer)
        return layers if all(layer.attention.output.dense for layer in layers) else []
    except AttributeError:
        return []


@contextmanager
def skipping(layers: Sequence[nn.Module], skips: Skips, attention_output: str) -> Iterator[None]:
    """Emulate skipped layers with hooks that replace their outputs. The pass still costs as much as a full one."""

    def return_input(_: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> Any:
        return (inputs[0], *output[1:]) if isinstance(output, tuple) else inputs[0]

    with ExitStack() as hooks:
        for i in skips.attention:
            projection = layers[i].get_submodule(attention_output)
            hooks.enter_context(projection.register_forward_hook(lambda _, __, output: torch.zeros_like(output)))
        for i in skips.layers:
            hooks.enter_context(layers[i].register_forward_hook(return_input))
        yield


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
    """Make a model from anything that maps ids [b, n] to logits [b, n, V], or to an object with `.logits`.

    `tokenizer` comes from transformers, tokenizers or another model, or is a folder or Hub name. Set `shift` if
    row i - 1 predicts position i, as in Dream. A module is not copied: each call uses its current weights and device,
    and keeps its mode and gradients. A plain callable gets its ids on `device`, by default the CPU.
    """
    if not callable(module_or_callable):
        raise ValueError(f"wrap takes a torch module or a callable, not {module_or_callable!r:.80}")
    check_flag("shift", shift)
    if mask_id is not None:
        check_integer("mask_id", mask_id, low=0)
    if max_length is not None:
        check_integer("max_length", max_length)
    config = checked_config(module_or_callable, shift)
    mask_id = getattr(config, "mask_token_id", None) if mask_id is None else int(mask_id)
    converted = _convert_tokenizer(tokenizer, mask_id)
    runner = Wrapped(module_or_callable, converted.mask_id, torch.device(device) if device else None, shift)
    limits = (getattr(config, key, None) for key in ("max_position_embeddings", "max_sequence_length"))
    name = name or str(getattr(module_or_callable, "__name__", type(module_or_callable).__name__))
    vocabulary = max(getattr(config, "vocab_size", None) or len(converted), converted.mask_id + 1)
    max_length = max_length or next(filter(None, limits), sys.maxsize)
    return Model(name, runner, converted, "wrapped", runner.weight.dtype, vocabulary, max_length)


def checked_config(call: Any, shift: bool) -> Any:
    """The transformers config of a user's model, or None. Raises if plain calls of that model would be wrong."""
    config = getattr(getattr(call, "__self__", call), "config", None)
    family = find_family({"model_type": getattr(config, "model_type", None)})
    if family and family.shift and not shift:
        raise ValueError(
            f"{family.name} predicts position i at row i - 1: pass shift=True. "
            "If your module aligns the rows itself, pass a function that calls it"
        )
    if family and family.blockwise:
        raise ValueError(
            f"{family.name} needs a block mask, and acfg passes only ids to a module: use acfg.load, "
            "or pass a function that adds the mask"
        )
    return config


class Wrapped(CallableRunner):
    def __init__(self, call: Callable[[Tensor], Any], mask_id: int, device: torch.device | None, shift: bool) -> None:
        owner = getattr(call, "__self__", call)  # for a bound method such as `module.forward`, this is the module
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
        # Inference mode is off: a tensor that the module caches in it, such as a rotary table, would break training.
        with self._eval_mode(), torch.inference_mode(False), torch.no_grad():
            return super().trunk(passes)

    def fingerprint(self) -> str | None:
        """A hash of the module's weights, attributes and code. None for a plain callable, whose weights are unknown."""
        if getattr(self.call, "__self__", self.call) is not self.module:
            return None
        with self._eval_mode():
            return fingerprint([self.call, self.shift])

    @contextmanager
    def _eval_mode(self) -> Iterator[None]:
        # Avoid `eval()` and `train()`: some parts may be frozen in eval mode, and some modules merge weights there.
        training = [part for part in self.module.modules() if part.training]
        try:
            for part in training:
                part.training = False
            yield
        finally:
            for part in training:
                part.training = True


def _convert_tokenizer(tokenizer: Any, mask_id: int | None) -> Tokenizer:
    if isinstance(tokenizer, Tokenizer):
        if mask_id not in (None, tokenizer.mask_id):
            raise ValueError(f"mask_id is {mask_id}, but this tokenizer's mask is {tokenizer.mask_id}")
        return tokenizer
    if isinstance(tokenizer, str | os.PathLike):
        folder = files.fetch(os.fspath(tokenizer), None, files.CONFIG + files.TOKENIZER, noun="tokenizer")
        config = read_json(folder / "config.json", optional=True)
        return load_tokenizer(folder, config, mask=mask_id)
    return convert_tokenizer("the tokenizer", tokenizer, [{"mask_token_id": mask_id}])
