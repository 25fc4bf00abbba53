"""The judge: a causal language model from transformers, which scores how likely a generated text is."""

from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

from acfg.evals.tasks.task import digest
from acfg.util.logs import log
from acfg.util.reads import digest_of

WINDOW = 1024  # tokens, or the model's context if that is shorter


class Judge:
    """The model is loaded on first use, so that a dry run needs no weights."""

    def __init__(self, name: str, device: Any = "auto") -> None:
        self.name, self.device = name, device
        self.losses: dict[tuple[str, str], tuple[float, int]] = {}  # cached: tuning grades a text more than once

    @cached_property
    def identity(self) -> str:
        """Its name. For a folder, which can be trained further or moved, a digest of its files."""
        files = [path for ending in ("json", "safetensors") for path in sorted(Path(self.name).glob(f"*.{ending}"))]
        return digest([digest_of(str(path)) for path in files]) if files else self.name

    def load(self) -> tuple[Any, Any]:
        """The model and its tokenizer."""
        return self._loaded

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        from acfg.models.hardware import choose_device

        try:
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
            model = AutoModelForCausalLM.from_pretrained(self.name, use_safetensors=True, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise ValueError(f"the judge {self.name} cannot be loaded: {str(error).splitlines()[0]:.300}") from None
        device = choose_device(self.device)
        model = model.to(device, model.dtype if device.type == "cuda" else torch.float32).eval()
        log.warning("the judge %s runs on %s", self.name, device)
        with torch.inference_mode():  # transformers also loads encoders, so check that attention is causal
            one, other = (model(torch.tensor([[5, last]], device=device)).logits[0, 0] for last in (6, 7))
        if not torch.allclose(one, other, atol=1e-2, rtol=1e-2) or tokenizer.eos_token_id is None:
            raise ValueError(f"the judge {self.name} is not a left-to-right language model, such as gpt2")
        return model, tokenizer

    def encode(self, text: str) -> list[int]:
        _, tokenizer = self.load()
        return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def loss(self, prompt: str, text: str) -> tuple[float, int]:
        """The negative log-likelihood of the text after the prompt, in nats, and its number of tokens."""
        if (prompt, text) not in self.losses:
            _, tokenizer = self.load()
            first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
            context, ids = [first, *self.encode(prompt)], [first, *self.encode(prompt + text)]
            start = len(commonprefix([context, ids]))  # noqa: RUF071 (not paths)
            if start == len(ids):  # an empty text is scored as the end token
                ids.append(tokenizer.eos_token_id)
            self.losses[prompt, text] = self._summed_loss(ids, start), len(ids) - start
        return self.losses[prompt, text]

    def _summed_loss(self, ids: list[int], start: int) -> float:
        """The negative log-likelihood of ids[start:]. After the first window, at least half of each one is context."""
        import torch

        model, _ = self.load()
        window, total = min(getattr(model.config, "max_position_embeddings", WINDOW), WINDOW), 0.0
        while start < len(ids):
            stop = min(max(start + window // 2, window), len(ids))
            window_ids = torch.tensor(ids[max(stop - window, 0) : stop], device=model.device)
            with torch.inference_mode():
                logits = (
                    model(window_ids[None]).logits[0, start - stop - 1 : -1].float()
                )  # row i - 1 predicts position i
            total += float(torch.nn.functional.cross_entropy(logits, window_ids[start - stop :], reduction="sum"))
            start = stop
        return total
