"""Maps our module names to each family's tensor names. A list of several names is concatenated into one matrix.

`{n}` stands for a layer and `{e}` for an expert.
"""

Table = dict[str, list[str]]


def _layers(prefix: str, modules: Table) -> Table:
    return {f"layers.{{n}}.{ours}": [f"{prefix}.{{n}}.{name}" for name in theirs] for ours, theirs in modules.items()}


LLADA = {
    "embedding": ["model.transformer.wte"],
    "norm": ["model.transformer.ln_f"],
    "head": ["model.transformer.ff_out"],
} | _layers(
    "model.transformer.blocks",
    {
        "attention_norm": ["attn_norm"],
        "qkv": ["q_proj", "k_proj", "v_proj"],
        "out": ["attn_out"],
        "mlp_norm": ["ff_norm"],
        "mlp.gate_up": ["ff_proj", "up_proj"],
        "mlp.down": ["ff_out"],
    },
)

LLAMA = {"embedding": ["model.embed_tokens"], "norm": ["model.norm"], "head": ["lm_head"]} | _layers(
    "model.layers",
    {
        "attention_norm": ["input_layernorm"],
        "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "q_norm": ["self_attn.q_norm"],
        "k_norm": ["self_attn.k_norm"],
        "out": ["self_attn.o_proj"],
        "mlp_norm": ["post_attention_layernorm"],
        "mlp.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
        "mlp.down": ["mlp.down_proj"],
        "mlp.router": ["mlp.gate"],
        "mlp.experts_gate_up": ["mlp.experts.{e}.gate_proj", "mlp.experts.{e}.up_proj"],
        "mlp.experts_down": ["mlp.experts.{e}.down_proj"],
    },
)

NEMOTRON = {ours: [name.replace("model.", "encoder.") for name in theirs] for ours, theirs in LLAMA.items()}
NEMOTRON["head"] = ["diffusion_head"]

LLADA2 = LLAMA | {"embedding": ["model.word_embeddings"]}
LLADA2 |= _layers(
    "model.layers",
    {
        "qkv": ["attention.query_key_value"],
        "q_norm": ["attention.query_layernorm"],
        "k_norm": ["attention.key_layernorm"],
        "out": ["attention.dense"],
        "mlp.expert_bias": ["mlp.gate.expert_bias"],
        "mlp.shared.gate_up": ["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"],
        "mlp.shared.down": ["mlp.shared_experts.down_proj"],
    },
)

MODERNBERT = {
    "embedding": ["model.embeddings.tok_embeddings"],
    "embedding_norm": ["model.embeddings.norm"],
    "norm": ["model.final_norm"],
    "head_dense": ["head.dense"],
    "head_norm": ["head.norm"],
    "head": ["decoder"],
} | _layers(
    "model.layers",
    {
        "attention_norm": ["attn_norm"],
        "qkv": ["attn.Wqkv"],
        "out": ["attn.Wo"],
        "mlp_norm": ["mlp_norm"],
        "mlp.gate_up": ["mlp.Wi"],
        "mlp.down": ["mlp.Wo"],
    },
)

# mdlm.py has already renamed MDLM's tensors to our names.
MDLM = {name: [name] for name in ("embedding", "norm", "head")} | _layers(
    "layers", {name: [name] for name in ("attention_norm", "qkv", "out", "mlp_norm", "mlp.up", "mlp.down")}
)
