"""Writes a small random checkpoint in each family's layout, from the transformers network that the family is.

Every family is a causal network of transformers with another mask, so that network gives the expected logits.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor


class Layout(NamedTuple):
    transformers_type: str
    options: dict[str, Any]  # of transformers' config
    config: dict[str, Any]  # what the family's config.json has instead
    mask_token: str  # which no file declares as the mask


SIZES = {"vocab_size": 352, "hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-3, "max_position_embeddings": 1024}
THETA = 300.0
LLADA_CONFIG = {"model_type": "llada", "d_model": 48, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "rope_theta": THETA}
LLADA_CONFIG |= {"mlp_hidden_size": 40, "mlp_ratio": 4, "max_sequence_length": 1024, "rope_parameters": None}
LLADA_NAMES = {
    "model.embed_tokens": "model.transformer.wte",
    "model.norm": "model.transformer.ln_f",
    "lm_head": "model.transformer.ff_out",
    "model.layers": "model.transformer.blocks",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "self_attn.o_proj": "attn_out",
    "mlp.gate_proj": "ff_proj",
    "mlp.down_proj": "ff_out",
    "self_attn.": "",
    "mlp.": "",
}
LAYOUTS = {
    "llada": Layout("llama", {}, LLADA_CONFIG, "<|mdm_mask|>"),
    "dream": Layout("qwen2", {}, {"model_type": "Dream", "bos_token_id": 0}, "<|mask|>"),
    # Like Qwen3's mixture, and unlike OLMoE's, it normalises queries and keys head by head.
    "llada-moe": Layout(
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": False},
        {"model_type": "llada", "num_experts": 4, "expert_intermediate_size": 24, "qk_layernorm": True},
        "<|mask|>",
    ),
    "illada": Layout("llama", {"tie_word_embeddings": True}, {"model_type": "illada"}, "<[MASK]>"),
    "a2d-qwen2": Layout("qwen2", {}, {"model_type": "a2d-qwen2"}, "<|mask|>"),
    "a2d-qwen3": Layout("qwen3", {"head_dim": 16}, {"model_type": "a2d-qwen3"}, "<|mask|>"),
}
LLADA2_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 16, "n_group": 4, "topk_group": 2}
LLADA2_EXPERTS |= {"n_routed_experts": 16, "n_shared_experts": 2, "routed_scaling_factor": 2.5}
BLOCK_LAYOUTS = {
    "sdar": Layout("qwen3", {"head_dim": 16}, {"model_type": "sdar"}, "<|MASK|>"),
    "a2d-qwen3-bd3lm": LAYOUTS["a2d-qwen3"],  # the folder's name must say so
    "llada2.0": Layout(
        "glm4_moe",
        {"head_dim": 16, "use_qk_norm": True, "first_k_dense_replace": 1, **LLADA2_EXPERTS},
        {"model_type": "llada2_moe", "num_experts": 16, "num_shared_experts": 2, "use_bias": False},
        "<|mask|>",
    ),
}
BLOCK_LAYOUTS["llada2.1"] = BLOCK_LAYOUTS["llada2.0"]
LLADA2_NAMES = {
    "embed_tokens": "word_embeddings",
    "self_attn.o_proj": "attention.dense",
    "self_attn.q_norm": "attention.query_layernorm",
    "self_attn.k_norm": "attention.key_layernorm",
    "e_score_correction_bias": "expert_bias",
}
TEXTS = ["It's 2025, and THEY'RE here: 12345.", "  two  spaces\n\n\ttab \r\n", "naïve cafe\u0301, 日本語 🙂"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def write_family(folder: Path, family: str, std: float = 0.25, **sizes: int) -> Callable[..., Tensor]:
    """Returns transformers' map from ids [n] to logits [n, V], row j being the prediction for position j.

    For a block diffusion family it also takes `sees` [n, n], which is true where position i attends to position j.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    layout, rope = (LAYOUTS | BLOCK_LAYOUTS)[family], {"rope_type": "default", "rope_theta": THETA}
    config = AutoConfig.for_model(
        layout.transformers_type,
        **SIZES | layout.options | sizes,
        rope_parameters=rope,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in network.named_parameters():
        parameter.normal_(mean=float("norm" in name), std=std)
    for name, buffer in network.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.uniform_(0, 0.5)
    network.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | layout.config))

    weights = load_file(folder / "model.safetensors")
    if family == "llada":
        for old, new in LLADA_NAMES.items():
            weights = {name.replace(old, new): weight for name, weight in weights.items()}
    if family.startswith("llada2"):
        for layer in (f"model.layers.{i}" for i in range(config.num_hidden_layers)):
            parts = [weights.pop(f"{layer}.self_attn.{name}_proj.weight") for name in "qkv"]
            weights[f"{layer}.attention.query_key_value.weight"] = torch.cat(parts)
        for old, new in LLADA2_NAMES.items():
            weights = {name.replace(old, new): weight for name, weight in weights.items()}
    if family == "illada":  # it is tied, yet stores a head, which its authors' code ignores
        weights["lm_head.weight"] = torch.zeros_like(weights["model.embed_tokens.weight"])
    save_file({name: weight.clone() for name, weight in weights.items()}, folder / "model.safetensors")
    _write_tokenizer(folder, family, layout.mask_token)

    def logits(ids: Any, sees: Tensor | None = None) -> Tensor:
        mask = torch.zeros(1, 1, len(ids), len(ids))
        if sees is not None:
            mask.masked_fill_(~sees, -torch.inf)
        rows = network(torch.as_tensor(ids)[None], attention_mask=mask).logits[0]
        return torch.cat([rows[:1], rows[:-1]]) if family == "dream" else rows

    logits.layers = network.model.layers  # for `skipping`
    return logits


def _write_tokenizer(folder: Path, family: str, mask_token: str) -> None:
    """Its merges are learnt across words, so that its ids depend on how a text is split before them."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=340, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(TEXTS, trainer)
    specials = ["<|endoftext|>", "<|beginoftext|>", "<|im_start|>", "<|im_end|>", mask_token]
    tokenizer.add_special_tokens(specials)
    settings = {"eos_token": specials[0], "bos_token": specials[1], "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if family == "dream":  # it ships vocab.json and merges.txt, and no tokenizer.json
        tokenizer.model.save(str(folder))
        (folder / "added_tokens.json").write_text(json.dumps({text: tokenizer.token_to_id(text) for text in specials}))
    else:
        tokenizer.save(str(folder / "tokenizer.json"))
