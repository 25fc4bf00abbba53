"""The models and prompts that speed is measured on."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

import acfg
from acfg.models.hardware import weight_bytes
from acfg.models.memory import free_bytes
from acfg.models.native import Native
from acfg.models.network.architecture import Architecture, LayerSpec
from acfg.models.network.linear import Linear
from acfg.models.network.quantized import NF4Linear, W8A8Linear, check_quantize
from acfg.models.network.transformer import Network
from acfg.models.tokenizer import Tokenizer
from acfg.settings import MODEL
from reference.checkpoint import byte_tokenizer, write_checkpoint
from reference.network import PlainNetwork

FULL_SIZE = {
    "llada-8b": Architecture(
        126464, 4096, 32, 32, 128, 12288, (LayerSpec(5e5),) * 32, 1e-5, 4096, rotate_in_float32=True
    ),
    "dream-7b": Architecture(
        152064, 3584, 28, 4, 128, 18944, (LayerSpec(1e6),) * 28, 1e-6, 131072, qkv_bias=True, shift=True
    ),
}
TOY = Architecture(300, 16, 2, 1, 8, 16, (LayerSpec(1e4),) * 2, 1e-5, 4096)  # for testing the GPU benchmark on a CPU
PARTS = ("tuning", "test")
PROMPT_TOKENS = range(736, 801)


@dataclass
class Workload:
    model: acfg.Model
    plain: Callable[[Tensor], Tensor]  # the same weights, with logits at every position
    prompts: list[Any]
    length: int
    block: int
    uncached_steps: int | None = None  # all uncached steps cost the same, so timing a few is enough
    quantized: dict[str, acfg.Model] = field(default_factory=dict)  # quantized versions of the model, by `quantize`

    def plain_input(self) -> tuple[Tensor, Tensor]:
        """The ids of the first prompt, and of the suffix that follows its answer."""
        prompt, suffix, tokenizer = self.prompts[0], [], self.model.tokenizer
        if isinstance(prompt, str):
            prompt, suffix = tokenizer.prefix + tokenizer.encode(prompt), tokenizer.suffix
        return tuple(torch.tensor(ids, dtype=torch.long, device=self.model.device) for ids in (prompt, suffix))


def random_prompts(model: acfg.Model, count: int, length: int) -> list[list[int]]:
    ordinary = min(model.mask_id, *model.tokenizer.end_ids)
    return torch.randint(ordinary, (count, length), generator=torch.Generator().manual_seed(0)).tolist()


def few_shot_prompts(model: acfg.Model, data_dir: str | None, part: str) -> list[str]:
    """Four-shot GSM8K prompts of about 768 tokens with different examples: 20 for tuning, or 32 others for testing."""
    from acfg.evals.spec import Spec
    from acfg.evals.tasks.building import build_tasks

    def by_question(limit: int) -> dict[str, str]:
        (task,) = build_tasks(Spec(["gsm8k"], data_dir, limit=limit, shots=4))
        prompts = [item.requests[0].prompt for item in task.items]
        fitting = [prompt for prompt in prompts if len(model.tokenizer.encode(prompt)) in PROMPT_TOKENS]
        return {prompt.rsplit("Question:", 1)[1]: prompt for prompt in fitting}

    tuning = dict(islice(by_question(200).items(), 20))
    if part == "tuning":
        return list(tuning.values())
    seen = by_question(600)  # the presets' errors in one block were measured on these
    return [prompt for question, prompt in by_question(1000).items() if question not in seen][:32]


def puzzles(kind: str, level: int, count: int) -> list[str]:
    """Prompts for `builtin:puzzles`, from the generated puzzles that it was not trained on."""
    from acfg.evals.tasks.planning import PUZZLES, is_held_out

    drawn = (puzzle for puzzle, _ in PUZZLES[kind].generate(level, Random(0)) if is_held_out(puzzle))
    return [f"Input: {puzzle} Output:" for puzzle in islice(drawn, count)]


def small(batch: int = 1, vocabulary: int = 4096, quantized: Sequence[str] = (), **load: Any) -> Workload:
    """Workload S: LLaDA's layout and proportions at width 512, with random weights."""
    sizes = {"layers": 8, "width": 512, "inner": 1536, "heads": 4, "vocabulary": vocabulary}
    with TemporaryDirectory() as name:
        folder = write_checkpoint(Path(name), spare_ids=0, **sizes)
        model, plain = acfg.load(folder, device="cpu", **load), PlainNetwork(folder)
        others = {name: acfg.load(folder, device="cpu", quantize=name, **load) for name in quantized}
    return Workload(model, plain, random_prompts(model, batch, 256), length=32, block=32, quantized=others)


def few_shot(batch: int = 1, **load: Any) -> Workload:
    """Workload P: the same model, shaped like few-shot evaluation."""
    work = small(**load)
    return replace(work, prompts=random_prompts(work.model, batch, 768), length=64, uncached_steps=8)


def paper_length(batch: int = 1, **load: Any) -> Workload:
    """Workload G: the same, with the 256 tokens that the A-CFG paper writes."""
    return replace(few_shot(batch, **load), length=256)


def modernbert(data_dir: str | None, **load: Any) -> Workload:
    """Trained weights, on the fidelity benchmark's first test prompts. The plain network is from transformers."""
    from transformers import AutoModelForMaskedLM

    hf_model = AutoModelForMaskedLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    model = acfg.load(MODEL, device="cpu", **load)
    prompts = few_shot_prompts(model, data_dir, "test")[:4]
    return Workload(model, lambda ids: hf_model(ids[None]).logits[0], prompts, 32, 32, uncached_steps=2)


def full_size(
    arch: Architecture, batch: int = 1, device: str = "cuda", compile: bool = False, dtype: torch.dtype = torch.bfloat16
) -> Workload:
    """Workload G on a full-size model with random weights.

    A second copy might not fit, so the plain baseline also uses our network, with logits at every position.
    """
    with torch.device("meta"):
        network = Network(arch).requires_grad_(False).to(dtype)
    torch.manual_seed(0)
    for weight in network.to_empty(device=device).parameters():
        weight.normal_(float(weight.ndim == 1), weight.shape[-1] ** -0.5)
    backend = byte_tokenizer(arch.vocabulary)
    tokenizer = Tokenizer(backend, backend.token_to_id("<|mdm_mask|>"), [backend.token_to_id("<|endoftext|>")])
    specs = {"family": "random", "dtype": dtype, "vocabulary": arch.vocabulary, "max_length": arch.context}

    def model_of(network: Network, compile: bool) -> acfg.Model:
        return acfg.Model("random", Native(network, tokenizer.mask_id, compile), tokenizer, **specs)

    ours, eager = model_of(network, compile), model_of(network, False)
    work = Workload(ours, eager.logits, random_prompts(ours, batch, 768), length=256, block=32, uncached_steps=8)
    for name in ("w8a8", "nf4"):
        try:
            work.quantized[name] = model_of(_quantized_copy(network, name, compile), compile)
        except (ValueError, ImportError) as reason:
            print(f"{name} is left out: {reason}")
    return work


def _quantized_copy(network: Network, quantize: str, compile: bool) -> Network:
    """The copy shares the embedding and the LM head with the original."""
    device = network.embedding.device
    check_quantize(quantize, device, compile)
    if (free_bytes(device) or 0) < 1.5 * weight_bytes(network, torch.bfloat16, quantize):
        raise ValueError("another copy of the weights would not leave room for the KV caches")
    other = deepcopy(network, memo={id(weight): weight for weight in network.parameters()})
    for name, module in list(other.layers.named_modules()):
        if isinstance(module, Linear):
            quantized = W8A8Linear(module.weight) if quantize == "w8a8" else NF4Linear(module.weight)
            other.layers.set_submodule(name, quantized)
            quantized.bias = module.bias
    return other
