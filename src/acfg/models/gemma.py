"""DiffusionGemma, on transformers' own module. Its encoder reads the prefix, and its decoder the last block."""

from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor

from acfg.errors import missing_extra
from acfg.models.checkpoint.families import Config
from acfg.models.checkpoint.tokenizer_files import generation_config, load_tokenizer
from acfg.models.generic import load_pretrained
from acfg.models.hardware import choose_dtype_that_fits
from acfg.models.model import Domain, Model, Source
from acfg.models.network.architecture import NO_SKIPS
from acfg.models.network.attention import without_cudnn
from acfg.models.runner import BlockDiffusionConfig, Noise, Pass, Runner
from acfg.models.wrapping import skipping
from acfg.util import seeds

MODEL_TYPE, NOISE_TOKEN = "diffusion_gemma", "<|acfg_noise|>"
TRANSFORMERS = "5.27"  # the first version that acfg's calls were tested with
KEPT_PREFIXES = 2  # for each sequence: the prompt's, and that of a guidance's other prompt
ATTENTION_OUTPUT = "post_attention_layernorm"


class GemmaRunner(Runner):
    """Runs one sequence at a time, so that an answer cannot depend on its batch, and logits take bounded memory."""

    can_cache = shift = has_affine_head = False
    head_rows, call_tokens = 256, 1024

    def __init__(self, module: Any, mask_id: int) -> None:
        self.module, self.mask_id, self.device = module, mask_id, module.device
        self.layers, self.vocabulary = len(module.model.decoder.layers), module.config.text_config.vocab_size
        self.blockwise = BlockDiffusionConfig(
            module.config.canvas_length, counts_from_answer=True, confidence="tempered", is_causal=True, has_noise=True
        )

    def active_parameters(self) -> int:
        config, weights = self.module.config.text_config, self.module.model.decoder.named_parameters()
        used_share = config.top_k_experts / config.num_experts
        return round(sum(weight.numel() * (used_share if ".experts." in name else 1) for name, weight in weights))

    def head(self, rows: Tensor) -> Tensor:
        cap = self.module.final_logit_softcapping
        logits = self.module.lm_head(rows.to(self.module.dtype)).to(self.device).float().div_(cap).tanh_().mul_(cap)
        return F.pad(logits, (0, max(self.mask_id + 1 - self.vocabulary, 0)), value=-torch.inf)

    @without_cudnn()
    def trunk(self, passes: Sequence[Pass]) -> list[Tensor]:
        return [self._run(work) for work in passes]

    def _run(self, work: Pass) -> Tensor:
        from transformers import DynamicCache

        assert work.grid
        noise, rows, stop = work.noise or Noise(), self.rows_for(work), work.grid.final_tokens(len(work.ids))
        prefix, block, states = work.ids[:stop].tolist(), work.ids[stop:].cpu(), []
        if not prefix or self.mask_id in prefix:
            raise ValueError("DiffusionGemma needs a prompt before its canvas, and reads no mask there")
        # Continue from the longest cached start that lies before all rows that are read.
        usable = [each for each in noise.prefixes if prefix[: len(each[0])] == each[0] and len(each[0]) <= rows.min()]
        known, cache = max(usable, key=lambda each: len(each[0]), default=([], None))
        if cache is None:
            cache = DynamicCache(config=self.module.config.get_text_config(decoder=True))
        noise.prefixes[:] = [each for each in noise.prefixes if each[1] is not cache][1 - KEPT_PREFIXES :]
        if new := prefix[len(known) :]:
            encoder = self.module.model.encoder
            with skipping(encoder.language_model.layers, NO_SKIPS if len(block) else work.skips, ATTENTION_OUTPUT):
                output = encoder(input_ids=torch.tensor([new], device=self.device), cache=cache)
            states.append(output.last_hidden_state[0])
        if len(block):
            noise.prefixes.append((prefix, cache))
            states.append(self._decode(work, block, noise, cache))
        work.computed = torch.arange(len(known), len(work.ids))
        return torch.cat([each.to(self.device) for each in states])[(rows - len(known)).to(self.device)]

    def _decode(self, work: Pass, block: Tensor, noise: Noise, cache: Any) -> Tensor:
        random_ids = torch.randint(self.vocabulary, block.shape, generator=seeds.generator(noise.seed, "noise"))
        canvas, decoder = random_ids.where(block == self.mask_id, block), self.module.model.decoder
        signal = noise.signal and noise.signal()[None, :, : self.vocabulary].to(self.module.dtype)
        with ExitStack() as hooks:
            hooks.enter_context(skipping(decoder.layers, work.skips, ATTENTION_OUTPUT))
            if signal is not None and noise.block is not None and not block.equal(noise.block):
                is_kept = (block == noise.block)[None, :, None]  # otherwise the signal would give a hidden token away

                def drop(_: Any, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
                    return inputs[0], inputs[1] * is_kept.to(inputs[1].device)

                hooks.enter_context(decoder.self_conditioning.register_forward_pre_hook(drop))
            ids = canvas[None].to(self.device)
            output = self.module.model(decoder_input_ids=ids, cache=cache, self_conditioning_logits=signal)
        return output.last_hidden_state[0]


def dtype_that_fits(name: str, folder: Path, device: torch.device, dtype: torch.dtype, is_auto: bool) -> torch.dtype:
    """Checked before the download. On `cuda`, transformers itself places what does not fit on other devices."""
    module = _empty_module(folder)
    if device == torch.device("cuda") or getattr(module.config, "quantization_config", None):
        return dtype
    return choose_dtype_that_fits(name, module.model.decoder, device, dtype, is_auto, None)


def _empty_module(folder: Path) -> Any:
    import transformers

    if Version(transformers.__version__).release < Version(TRANSFORMERS).release:
        raise ValueError(f"DiffusionGemma needs transformers {TRANSFORMERS} or later, not {transformers.__version__}")
    with torch.device("meta"):
        return transformers.DiffusionGemmaForBlockDiffusion(transformers.AutoConfig.from_pretrained(folder))


def load_gemma(name: str, source: Source, config: Config, device: torch.device, dtype: torch.dtype) -> Model:
    """On the meta device, no weights are read. On `cuda` without an index, they are spread over all GPUs."""
    folder, options, module = source.folder, dict[str, Any](dtype=dtype), _empty_module(source.folder)
    if device.type != "meta":
        if device.type != "cpu" or config.get("quantization_config"):
            if not find_spec("accelerate"):
                raise missing_extra("DiffusionGemma", "accelerate", "quantize")
            options["device_map"] = "auto" if device == torch.device("cuda") else device
        module = load_pretrained(name, type(module), folder, config, options)
    text = module.config.text_config
    ends = {"eos_token_id": config.get("eos_token_id") or text.eos_token_id}
    tokenizer = load_tokenizer(source.tokenizer or folder, ends, None, generation_config(folder), mask=NOISE_TOKEN)
    if not tokenizer.prefix and text.bos_token_id is not None:  # Gemma reads no text without it
        tokenizer.prefix = [text.bos_token_id]
    runner, vocabulary = GemmaRunner(module.eval(), tokenizer.mask_id), max(text.vocab_size, tokenizer.mask_id + 1)
    limit, domain = text.max_position_embeddings, Domain.of(config.get("acfg") or {})
    return Model(name, runner, tokenizer, "DiffusionGemma", dtype, vocabulary, limit, source=source, domain=domain)
