"""Tiny models with a causal prefix on transformers' networks, and their samplers as plain loops without a cache."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from reference.checkpoint import SPECIALS, TEMPLATE, byte_tokenizer

VOCABULARY = 264
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 12}
YARN |= {"beta_fast": 1.0, "beta_slow": 0.05, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}


def _write_tokenizer(folder: Path) -> None:
    byte_tokenizer(VOCABULARY).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": SPECIALS[0], "chat_template": TEMPLATE}))


def _without_attention(layers, skipped):
    return [layers[i].self_attn.o_proj.register_forward_hook(lambda _, __, out: 0 * out) for i in skipped]


def write_nemotron(folder: Path, block: int = 4):
    """Returns a function from ids [n] and the prefix's length to logits [n, V], row j predicting position j.

    Its `skipped` layers get no attention.
    """
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 4,
        "head_dim": 16,
    }
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 480, "rms_norm_eps": 1e-5}
    torch.manual_seed(0)
    config = transformers.Ministral3Config(
        **sizes, rope_parameters=dict(YARN), initializer_range=0.3, pad_token_id=None
    )
    network = transformers.Ministral3ForCausalLM(config).eval()
    names = {
        name: name.replace("model.", "encoder.").replace("lm_head", "diffusion_head") for name in network.state_dict()
    }
    save_file({names[name]: weight for name, weight in network.state_dict().items()}, folder / "model.safetensors")
    _write_tokenizer(folder)
    own = {"model_type": "nemotron_labs_diffusion", "block_size": block, "rope_parameters": YARN}
    own["mask_token_id"] = byte_tokenizer(VOCABULARY).token_to_id(SPECIALS[1])
    (folder / "config.json").write_text(json.dumps(sizes | own))

    @torch.no_grad()
    def logits(ids, prefix, skipped=()):
        hooks = _without_attention(network.model.layers, skipped)
        at = torch.arange(len(ids))
        sees = (at <= at[:, None]) | (at[:, None] >= prefix)
        rows = network(
            ids[None], attention_mask=torch.zeros(sees.shape).masked_fill(~sees, -torch.inf)[None, None]
        ).logits[0]
        for hook in hooks:
            hook.remove()
        return rows[torch.where(at <= prefix, at - 1, at).clamp(min=0)]

    return logits


def nemotron_generate(predict, prompt, mask_id, length, block):
    """`predict(ids, prefix)` gives the guided logits of the block that follows the prefix."""
    ids = torch.tensor(prompt)
    while len(ids) < len(prompt) + length:
        prefix = len(ids)
        ids = torch.cat([ids, torch.full((block,), mask_id)])
        for step in range(block):
            logits = predict(ids, prefix)
            tokens = logits.index_fill(1, torch.tensor([mask_id]), -torch.inf).argmax(-1)
            confidence = logits.double().softmax(-1)[range(block), tokens].masked_fill(ids[prefix:] != mask_id, -1)
            chosen = confidence.argmax() if step else 0
            ids[prefix + chosen] = tokens[chosen]
    return ids[len(prompt) :].tolist()


def tiny_gemma(vocabulary: int, canvas: int, end_id: int, initializer_range: float = 0.2, **sizes):
    text = {"vocab_size": vocabulary, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "head_dim": 8}
    text |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8, "global_head_dim": 16}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
    text |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16, "initializer_range": initializer_range}
    text |= {"eos_token_id": end_id, "bos_token_id": end_id, "pad_token_id": None} | sizes
    vision = {"model_type": "gemma4_vision", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
    torch.manual_seed(0)
    config = transformers.DiffusionGemmaConfig(
        text_config=text, vision_config=vision, canvas_length=canvas, initializer_range=initializer_range
    )
    return transformers.DiffusionGemmaForBlockDiffusion(config).eval()


def write_gemma(folder: Path, sharpness: float = 1.0):
    module = tiny_gemma(VOCABULARY, 8, byte_tokenizer(VOCABULARY).token_to_id(SPECIALS[0]))
    module.model.decoder.norm.weight.data *= sharpness  # a sure model accepts several tokens, and stops early
    # With random weights, a strong feedback would blow up rounding errors within a few steps.
    module.model.decoder.self_conditioning.down_proj.weight.data *= 0.02
    module.save_pretrained(folder)
    _write_tokenizer(folder)
    return module


@torch.no_grad()
def gemma_logits(module, prefix, canvas, signal, hidden=None, skipped=()):
    """[canvas, V]. `hidden` positions get no self-conditioning, and `skipped` layers of the decoder no attention."""
    decoder, cache = module.model.decoder, transformers.DynamicCache(config=module.config.get_text_config(decoder=True))
    module.model.encoder(input_ids=torch.tensor([prefix]), cache=cache)
    hooks = _without_attention(decoder.layers, skipped)
    if hidden is not None:
        norm = decoder.self_conditioning.pre_norm
        hooks.append(norm.register_forward_hook(lambda _, __, out: out.index_fill(1, hidden, 0)))
    signal = None if signal is None else signal[None]
    logits = module(decoder_input_ids=canvas[None], cache=cache, self_conditioning_logits=signal).logits[0]
    for hook in hooks:
        hook.remove()
    return logits


def gemma_generate(predict, prompt, draws, canvases, size, steps):
    """`predict(prefix, canvas, noise, accepted, signal)` gives the guided logits.

    `draws` yields each step's noise [size], and a function that samples from logits.
    """
    ids = list(prompt)
    for _ in range(canvases):
        tokens, accepted, signal, last = torch.zeros(size).long(), torch.zeros(size).bool(), None, None
        for n in range(steps, 0, -1):
            noise, sample = next(draws)
            signal = predict(ids, tokens.where(accepted, noise), noise, accepted, signal) / (0.4 + 0.4 * n / steps)
            tokens, best = sample(signal), signal.argmax(-1)
            entropy, order = torch.distributions.Categorical(logits=signal).entropy().sort()
            accepted = accepted.scatter(0, order, entropy.cumsum(0) - entropy <= 0.1)
            if last is not None and best.equal(last) and entropy.mean() < 0.005:
                break
            last = best
        ids += best.tolist()
    return ids[len(prompt) :]
