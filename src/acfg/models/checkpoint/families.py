"""Finds a checkpoint's family, and converts its config.json to an `Architecture`. Unknown options raise an error."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from acfg.errors import check_choice, check_integer, check_number, log
from acfg.models.checkpoint import mdlm
from acfg.models.network.architecture import Architecture, ExpertGroups, LayerSpec, Yarn
from acfg.models.runner import BlockDiffusionConfig

Config = dict[str, Any]
OFF = (None, False)
SIZE_KEYS = {"vocabulary": "vocab_size", "width": "hidden_size", "heads": "num_attention_heads"}
SIZE_KEYS |= {"context": "max_position_embeddings"}


@dataclass(frozen=True)
class Family:
    name: str
    describe: Callable[[Config], Architecture]
    names: str  # of its tensors: a key of weight_names.yaml
    mask_token: str  # used if the checkpoint declares no mask token
    blockwise: BlockDiffusionConfig | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    adds_bos_and_eos: bool = False  # BOS before text, and EOS after a scored answer
    shift: bool = False  # row i - 1 predicts position i
    stores_unused_head: bool = False  # the published weights include an LM head that is unused, since it is tied
    trained_length: int | None = None  # set if it is less than the context length in the config
    fold: Callable[..., dict[str, Any]] | None = None  # computes our weights from the stored ones
    tokenizer: str | None = None  # a Hub tokenizer for checkpoints without one; the mask is appended to its vocabulary
    first_token: str | None = None  # a token that must precede text, although the tokenizer does not add it


def _check_options(config: Config, *off: str, **supported: tuple[Any, ...]) -> None:
    for key, values in (dict.fromkeys(off, OFF) | supported).items():
        if key in config and config[key] not in values:
            raise ValueError(f"config.json sets {key}={config[key]!r}, which acfg does not implement")


def _read_size(config: Config, *keys: str) -> int:
    """Read a positive integer from the first of `keys` that is set."""
    key = next((key for key in keys if config.get(key) is not None), keys[-1])
    check_integer(f"config.json's {key}", config.get(key))
    return config[key]


def _read_number(config: Config, key: str, default: float | None = None) -> float:
    check_number(f"config.json's {key}", config.get(key, default))
    return float(config.get(key, default))  # type: ignore[arg-type]


def _read_rope_theta(config: Config, key: str = "rope_theta", layer_type: str = "full_attention") -> float:
    """Read the RoPE base. Transformers 5 moved it into `rope_parameters`, which may have an entry per layer type."""
    for name in ("rope_scaling", "rope_parameters"):
        rope = config.get(name) or {}
        rope = rope.get(layer_type, rope) if isinstance(rope, dict) else {"rope_type": rope}
        if rope.get("rope_type", rope.get("type", "default")) != "default" or rope.get("partial_rotary_factor", 1) != 1:
            raise ValueError(f"config.json sets {name}={config[name]!r}, which acfg does not implement")
        if "rope_theta" in rope:
            config = config | {key: rope["rope_theta"]}
    return _read_number(config, key)


def _architecture(config: Config, keys: dict[str, str], **fields: Any) -> Architecture:
    """`keys` names the sizes that a family calls differently from transformers. The first key that is set counts."""
    sizes: Config = {name: _read_size(config, *names.split()) for name, names in (SIZE_KEYS | keys).items()}
    derived = {"kv_heads": sizes["heads"], "head_size": sizes["width"] // sizes["heads"], "inner": 4 * sizes["width"]}
    return Architecture(**derived | sizes | fields)


def _llada(config: Config) -> Architecture:
    _check_options(config, block_type=("llama",), activation_type=("silu",), layer_norm_type=("rms",))
    _check_options(config, layer_norm_with_affine=(True,), rope=(True,), block_group_size=(1,), clip_qkv=(None,))
    _check_options(config, "include_bias", "include_qkv_bias", "bias_for_layer_norm", "attention_layer_norm")
    _check_options(config, "input_emb_norm", "scale_logits", "alibi", "multi_query_attention")
    keys = {"vocabulary": "embedding_size vocab_size", "width": "d_model", "context": "max_sequence_length"}
    inner = config.get("mlp_hidden_size") and _read_size(config, "mlp_hidden_size")
    return _architecture(
        config,
        keys | {"heads": "n_heads", "kv_heads": "n_kv_heads n_heads"},
        inner=inner or _read_size(config, "mlp_ratio") * _read_size(config, "d_model"),
        layers=(LayerSpec(_read_rope_theta(config)),) * _read_size(config, "n_layers"),
        eps=_read_number(config, "rms_norm_eps"),
        tied=bool(config.get("weight_tying")),
        rotate_in_float32=bool(config.get("rope_full_precision", True)),
    )


def _llama(config: Config, inner: str = "intermediate_size", **switches: Any) -> Architecture:
    layers = _read_size(config, "num_hidden_layers")
    _check_options(config, hidden_act=("silu",), attention_bias=(*OFF, switches.get("qkv_bias")))
    _check_options(config, layer_norm_eps=(None,), clip_qkv=(None,), partial_rotary_factor=(None, 1))
    _check_options(config, layer_types=(None, ["full_attention"] * layers))
    _check_options(config, "mlp_bias", "use_sliding_window", "is_causal")
    keys = {"kv_heads": "num_key_value_heads num_attention_heads", "inner": inner}
    keys |= {"head_size": "head_dim"} if config.get("head_dim") else {}
    switches |= {"eps": _read_number(config, "rms_norm_eps"), "tied": bool(config.get("tie_word_embeddings"))}
    return _architecture(config, keys, layers=(LayerSpec(_read_rope_theta(config)),) * layers, **switches)


def _llada_moe(config: Config) -> Architecture:
    arch = _llama(config, "expert_intermediate_size", qk_norm=bool(config.get("qk_layernorm")))
    _check_options(config, moe_layer_freq=(None, [1] * len(arch.layers)), moe_router_score_function=(None, "softmax"))
    _check_options(config, routed_scaling_factor=(None, 1), router_num_group=(None,), router_topk_group=(None,))
    _check_options(config, "shared_expert_intermediate_size", "moe_router_enable_expert_bias", "norm_topk_prob")
    experts = _read_size(config, "num_experts")
    check_integer("config.json's num_experts_per_tok", config.get("num_experts_per_tok"), high=experts)
    return replace(arch, experts=experts, experts_per_token=config["num_experts_per_tok"])


def _llada2(config: Config) -> Architecture:
    # The authors' code ignores the first three options, but other values would describe a different network.
    _check_options(config, score_function=("sigmoid",), norm_topk_prob=(True,), moe_router_enable_expert_bias=(True,))
    _check_options(config, "norm_head", "norm_softmax", "using_split_qkv_in_self_attention", "use_qkv_bias")
    _check_options({"use_bias": config.get("use_bias", True)}, use_bias=OFF)
    rope = config.get("rope_parameters") or {}
    rotary_share = _read_number(rope if "partial_rotary_factor" in rope else config, "partial_rotary_factor", 1)
    check_number("config.json's partial_rotary_factor", rotary_share, high=1)
    fully_rotated = config | {"partial_rotary_factor": 1, "rope_parameters": rope | {"partial_rotary_factor": 1}}
    arch = _llama(fully_rotated, "moe_intermediate_size", qk_norm=bool(config.get("use_qk_norm", True)))

    experts, groups = _read_size(config, "num_experts"), _read_size(config, "n_group")
    if experts % groups or experts < 2 * groups:
        raise ValueError(f"config.json's {experts} experts cannot be split into {groups} equal groups of two or more")
    check_integer("config.json's topk_group", kept := _read_size(config, "topk_group"), high=groups)
    per_token = _read_size(config, "num_experts_per_tok")
    check_integer("config.json's num_experts_per_tok", per_token, high=kept * experts // groups)
    dense, shared = (config.get(key) or 0 for key in ("first_k_dense_replace", "num_shared_experts"))
    check_integer("config.json's first_k_dense_replace", dense, low=0)
    check_integer("config.json's num_shared_experts", shared, low=0)
    return replace(
        arch,
        rotated=int(arch.head_size * rotary_share),
        experts=experts,
        experts_per_token=per_token,
        expert_groups=ExpertGroups(groups, kept, _read_number(config, "routed_scaling_factor")),
        shared_inner=shared * arch.inner,
        dense_layers=dense,
        dense_inner=_read_size(config, "intermediate_size"),
    )


# No published config was read whole, so any other key is refused.
NEMOTRON_KEYS = """
    ar_loss_weight architectures attention_bias attention_dropout attn_implementation auto_map block_size bos_token_id
    dlm_loss_weight dlm_paradigm dp_varying_mask_ratio dtype eos_token_id head_dim hidden_act hidden_size
    initializer_range intermediate_size mask_token_id max_position_embeddings mlp_bias model_type num_attention_heads
    num_hidden_layers num_key_value_heads pad_token_id rms_norm_eps rope_parameters sliding_window tie_word_embeddings
    torch_dtype transformers_version use_cache vocab_size _name_or_path acfg
"""
YARN_KEYS = ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "llama_4_scaling_beta")


def _nemotron(config: Config) -> Architecture:
    rope = config.get("rope_parameters") or {}
    unknown = config.keys() - NEMOTRON_KEYS.split()
    unknown |= rope.keys() - {*YARN_KEYS, "rope_theta", "rope_type", "type", "mscale", "mscale_all_dim"}
    if unknown:
        raise ValueError(f"config.json sets {min(unknown)}, which acfg does not implement")
    _check_options(config, dlm_paradigm=("bidirectional",), sliding_window=(None,))
    # With any other mscale, or none, the cosines and sines would be scaled.
    scaling = {"rope_type": None, "mscale": None, "mscale_all_dim": None} | rope
    _check_options(scaling, rope_type=("yarn",), type=("yarn",), mscale=(1,), mscale_all_dim=(1,))
    yarn = Yarn._make(_read_number(rope, key) for key in YARN_KEYS)
    return _llama(config | {"rope_parameters": {"rope_theta": rope.get("rope_theta")}}, yarn=yarn)


def _mdlm(config: Config) -> Architecture:
    _check_options(config, "time_conditioning")
    keys = {"width": "hidden_dim", "heads": "n_heads", "context": "model_length"}
    layers = (LayerSpec(1e4),) * _read_size(config, "n_blocks")
    return _architecture(config, keys, layers=layers, eps=1e-5, head_bias=True, rotate_in_float32=True, gpt=True)


def _modernbert(config: Config) -> Architecture:
    _check_options(config, hidden_activation=("gelu",), classifier_activation=("gelu",))
    _check_options(config, "attention_bias", "mlp_bias", "norm_bias", "classifier_bias", "causal_mask", "is_causal")
    full = LayerSpec(_read_rope_theta(config, "global_rope_theta"))
    theta = _read_rope_theta(config, "local_rope_theta", "sliding_attention")
    sliding = LayerSpec(theta, _read_size(config, "local_attention") // 2)
    by_layer_type = {"full_attention": full, "sliding_attention": sliding}
    layer_types = config.get("layer_types") or [
        "sliding_attention" if i % _read_size(config, "global_attn_every_n_layers") else "full_attention"
        for i in range(_read_size(config, "num_hidden_layers"))
    ]
    for layer_type in layer_types:
        _check_options({"layer_types": layer_type}, layer_types=tuple(by_layer_type))
    return _architecture(
        config,
        {"inner": "intermediate_size"},
        layers=tuple(by_layer_type[layer_type] for layer_type in layer_types),
        eps=_read_number(config, "norm_eps", 1e-5),
        tied=bool(config.get("tie_word_embeddings", True)),
        head_bias=bool(config.get("decoder_bias", True)),
        rotate_in_float32=True,
        encoder=True,
    )


_qwen2, _qwen3 = partial(_llama, qkv_bias=True), partial(_llama, qk_norm=True)
_dream = partial(_qwen2, shift=True)

LLADA2_BLOCKS = BlockDiffusionConfig(32, threshold=0.95, steps_within_length=True, confidence="filtered")
SDAR_BLOCKS = BlockDiffusionConfig(4, threshold=0.85, confidence="tempered")
BD3LM_BLOCKS = BlockDiffusionConfig(32, counts_from_answer=True)

# The keys are `model_type` values, plus variants that are detected from the checkpoint's name.
FAMILIES = {
    "llada": Family("LLaDA", _llada, "llada", "<|mdm_mask|>"),
    "lladamoe": Family("LLaDA-MoE", _llada_moe, "llama", "<|mask|>"),
    "illada": Family("iLLaDA", _llama, "llama", "<[MASK]>", stores_unused_head=True),
    "dream": Family("Dream", _dream, "llama", "<|mask|>", adds_bos_and_eos=True, shift=True, trained_length=2048),
    "a2d-qwen2": Family("A2D Qwen2", _qwen2, "llama", "<|mask|>"),
    # Its authors prompt it with an empty think block.
    "a2d-qwen3": Family("A2D Qwen3", _qwen3, "llama", "<|mask|>", template_options={"enable_thinking": False}),
    "mdlm": Family(
        "MDLM", _mdlm, "mdlm", "[MASK]", fold=mdlm.fold, tokenizer="openai-community/gpt2", first_token="<|endoftext|>"
    ),
    "modernbert": Family("ModernBERT", _modernbert, "modernbert", "[MASK]"),
    "llada2_moe": Family("LLaDA2.0", _llada2, "llada2", "<|mask|>", LLADA2_BLOCKS),
    "llada2.1": Family("LLaDA2.1", _llada2, "llada2", "<|mask|>", replace(LLADA2_BLOCKS, edit_threshold=0.9)),
    "sdar": Family("SDAR", _qwen3, "llama", "<|MASK|>", SDAR_BLOCKS),
    "nemotron_labs_diffusion": Family(
        "Nemotron-Labs-Diffusion", _nemotron, "nemotron", "<SPECIAL_100>", replace(BD3LM_BLOCKS, is_causal=True)
    ),
}
FAMILIES["llada2_moe_veomni"] = FAMILIES["llada2_moe"]  # the name that the authors' training code saves
for kind in ("a2d-qwen2", "a2d-qwen3"):
    FAMILIES[f"{kind}-bd3lm"] = replace(FAMILIES[kind], name=f"{FAMILIES[kind].name} bd3lm", blockwise=BD3LM_BLOCKS)


def find_family(config: Config) -> Family | None:
    model_type = str(config.get("model_type")).lower()
    # LLaDA-MoE also has the model_type "llada".
    return FAMILIES.get("lladamoe" if model_type == "llada" and config.get("num_experts") else model_type)


# model_type -> variant -> (a pattern for the checkpoint's name, a key of FAMILIES).
LLADA2_NAMES = {"llada2.0": (r"llada[-_ ]?2[._]0", "llada2_moe"), "llada2.1": (r"llada[-_ ]?2[._]1", "llada2.1")}
VARIANTS = {kind: {"mdlm": ("mdlm", kind), "bd3lm": ("bd3lm", f"{kind}-bd3lm")} for kind in ("a2d-qwen2", "a2d-qwen3")}
VARIANTS |= {"llada2_moe": LLADA2_NAMES, "llada2_moe_veomni": LLADA2_NAMES}
UNSUPPORTED = {
    "fast_dllm_qwen": "Fast-dLLM v2, which predicts a block's first token from the block before it",
    "sdar_moe": "SDAR's mixture of experts (sdar_moe), which has a different architecture from SDAR",
}
LLADA22 = "LLaDA2.2, which routes its experts by block, and inserts and deletes tokens"


def resolve_family(name: str, config: Config, variant: str | None) -> Family | None:
    """Find a checkpoint's family. `name` is its Hub name or full path. `variant` overrides the guess from the name."""
    model_type = str(config.get("model_type")).lower()
    if model_type in UNSUPPORTED or (model_type.startswith("llada2_moe") and config.get("expert_capacity") is not None):
        raise ValueError(f"acfg does not run {name}: it is {UNSUPPORTED.get(model_type, LLADA22)}")
    if model_type not in VARIANTS:
        if variant is not None:
            raise ValueError(f"family applies only to LLaDA2 and A2D models, but {name} has model_type {model_type!r}")
        family = find_family(config)
        return _with_block_length(family, name, config) if family and family.blockwise else family
    variants = VARIANTS[model_type]
    if variant is None:
        variant = _guess_variant(name, variants)
    variant = variant.lower() if isinstance(variant, str) else variant
    check_choice("family", variant, list(variants))
    return FAMILIES[variants[variant][1]]


def _guess_variant(name: str, variants: dict[str, tuple[str, str]]) -> str:
    """The variant that the checkpoint's folder names, or else the folder that holds it."""
    named: list[str] = []
    for part in _last_folders(name):
        named = [key for key, (regex, _) in variants.items() if re.search(regex, part, re.IGNORECASE)] or named
    # LLaDA2.0 and 2.1 are one network, with other sampler defaults.
    if len(named) != 1 and variants is not LLADA2_NAMES:
        raise ValueError(
            f"neither the config nor the name of {name} tells whether it has full attention (mdlm) or block attention "
            "(bd3lm): pass --family mdlm or --family bd3lm"
        )
    chosen = [*named, *variants][0]
    log.warning("treating %s as %s: --family overrides that", name, chosen)
    return chosen


def is_named_base(name: str) -> bool:
    """Whether the name ends as a base model's does. Dream's base model has the same files as its chat model."""
    return bool(re.search(r"(?i)(\b|_)base([-_][\d.]+[bm])?\Z", _last_folders(name)[-1]))


def _last_folders(name: str) -> tuple[str, ...]:
    """A checkpoint's folder and the one that holds it. A folder further up may be a project's, with any name."""
    parts = Path(name).parts
    return (parts[:-2] if parts[-2:-1] == ("snapshots",) else parts)[-2:]  # as in the Hub's cache


def _with_block_length(family: Family, name: str, config: Config) -> Family:
    """Read SDAR's block length from the name (-b8, -b16, ...), or else from the config, which may lack it."""
    assert family.blockwise
    size = config.get("block_size") or family.blockwise.size
    check_integer("config.json's block_size", size)
    if sizes_in_name := re.findall(r"sdar[^/\\]*-b([1-9][0-9]{0,3})\b", name, re.IGNORECASE):
        size = int(sizes_in_name[-1])
        log.warning("treating %s as trained on blocks of %d, by its name: --block overrides that", name, size)
    return replace(family, blockwise=replace(family.blockwise, size=size))
