"""A runner for any model that maps ids to logits. The logits serve as hidden states, and the head does nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from acfg.models.network.architecture import Skips
from acfg.models.network.attention import without_cudnn
from acfg.models.runner import Pass, Runner
from acfg.util.batching import pack, upload


class CallableRunner(Runner):
    can_cache = False
    head_rows = 256
    call_tokens = 1024

    def __init__(
        self,
        call: Callable[[Tensor], Any],
        mask_id: int,
        device: torch.device,
        shift: bool = False,
        call_tokens: int = call_tokens,
    ) -> None:
        self.call, self.mask_id, self.device = call, mask_id, device
        self.shift, self.call_tokens = shift, call_tokens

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
        def length(i: int) -> int:
            return len(passes[i].ids)

        def batch_key(i: int) -> tuple[int, Skips]:
            return length(i), passes[i].skips

        results: dict[int, Tensor] = {}
        for (_, skips), group in groupby(sorted(range(len(passes)), key=batch_key), batch_key):
            for batch in pack(group, length, self.call_tokens):
                with skipping(_bert_layers(self.call) if skips else [], skips, "attention.output.dense"):
                    logits = self._logits(torch.stack([upload(passes[i].ids, self.device) for i in batch]))
                for i, rows in zip(batch, logits, strict=True):
                    results[i] = rows[upload(self.rows_for(passes[i]), rows.device)]
        return [results[i] for i in range(len(passes))]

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
