# For each layout, from our module names to its tensor names. Several names are concatenated into one matrix.
# {n} stands for a layer and {e} for an expert.

llada:
  embedding: [model.transformer.wte]
  norm: [model.transformer.ln_f]
  head: [model.transformer.ff_out]
  layers.{n}.attention_norm: ["model.transformer.blocks.{n}.attn_norm"]
  layers.{n}.qkv:
    - model.transformer.blocks.{n}.q_proj
    - model.transformer.blocks.{n}.k_proj
    - model.transformer.blocks.{n}.v_proj
  layers.{n}.out: ["model.transformer.blocks.{n}.attn_out"]
  layers.{n}.mlp_norm: ["model.transformer.blocks.{n}.ff_norm"]
  layers.{n}.mlp.gate_up:
    - model.transformer.blocks.{n}.ff_proj
    - model.transformer.blocks.{n}.up_proj
  layers.{n}.mlp.down: ["model.transformer.blocks.{n}.ff_out"]

llama: &llama
  embedding: [model.embed_tokens]
  norm: [model.norm]
  head: [lm_head]
  layers.{n}.attention_norm: ["model.layers.{n}.input_layernorm"]
  layers.{n}.qkv:
    - model.layers.{n}.self_attn.q_proj
    - model.layers.{n}.self_attn.k_proj
    - model.layers.{n}.self_attn.v_proj
  layers.{n}.q_norm: ["model.layers.{n}.self_attn.q_norm"]
  layers.{n}.k_norm: ["model.layers.{n}.self_attn.k_norm"]
  layers.{n}.out: ["model.layers.{n}.self_attn.o_proj"]
  layers.{n}.mlp_norm: ["model.layers.{n}.post_attention_layernorm"]
  layers.{n}.mlp.gate_up:
    - model.layers.{n}.mlp.gate_proj
    - model.layers.{n}.mlp.up_proj
  layers.{n}.mlp.down: ["model.layers.{n}.mlp.down_proj"]
  layers.{n}.mlp.router: ["model.layers.{n}.mlp.gate"]
  layers.{n}.mlp.experts_gate_up:
    - model.layers.{n}.mlp.experts.{e}.gate_proj
    - model.layers.{n}.mlp.experts.{e}.up_proj
  layers.{n}.mlp.experts_down: ["model.layers.{n}.mlp.experts.{e}.down_proj"]

llada2:
  <<: *llama
  embedding: [model.word_embeddings]
  layers.{n}.qkv: ["model.layers.{n}.attention.query_key_value"]
  layers.{n}.q_norm: ["model.layers.{n}.attention.query_layernorm"]
  layers.{n}.k_norm: ["model.layers.{n}.attention.key_layernorm"]
  layers.{n}.out: ["model.layers.{n}.attention.dense"]
  layers.{n}.mlp.expert_bias: ["model.layers.{n}.mlp.gate.expert_bias"]
  layers.{n}.mlp.shared.gate_up:
    - model.layers.{n}.mlp.shared_experts.gate_proj
    - model.layers.{n}.mlp.shared_experts.up_proj
  layers.{n}.mlp.shared.down: ["model.layers.{n}.mlp.shared_experts.down_proj"]

nemotron:
  embedding: [encoder.embed_tokens]
  norm: [encoder.norm]
  head: [diffusion_head]
  layers.{n}.attention_norm: ["encoder.layers.{n}.input_layernorm"]
  layers.{n}.qkv:
    - encoder.layers.{n}.self_attn.q_proj
    - encoder.layers.{n}.self_attn.k_proj
    - encoder.layers.{n}.self_attn.v_proj
  layers.{n}.out: ["encoder.layers.{n}.self_attn.o_proj"]
  layers.{n}.mlp_norm: ["encoder.layers.{n}.post_attention_layernorm"]
  layers.{n}.mlp.gate_up:
    - encoder.layers.{n}.mlp.gate_proj
    - encoder.layers.{n}.mlp.up_proj
  layers.{n}.mlp.down: ["encoder.layers.{n}.mlp.down_proj"]

modernbert:
  embedding: [model.embeddings.tok_embeddings]
  embedding_norm: [model.embeddings.norm]
  norm: [model.final_norm]
  head_dense: [head.dense]
  head_norm: [head.norm]
  head: [decoder]
  layers.{n}.attention_norm: ["model.layers.{n}.attn_norm"]
  layers.{n}.qkv: ["model.layers.{n}.attn.Wqkv"]
  layers.{n}.out: ["model.layers.{n}.attn.Wo"]
  layers.{n}.mlp_norm: ["model.layers.{n}.mlp_norm"]
  layers.{n}.mlp.gate_up: ["model.layers.{n}.mlp.Wi"]
  layers.{n}.mlp.down: ["model.layers.{n}.mlp.Wo"]

# mdlm.py has already renamed these tensors to our names.
mdlm:
  embedding: [embedding]
  norm: [norm]
  head: [head]
  layers.{n}.attention_norm: ["layers.{n}.attention_norm"]
  layers.{n}.qkv: ["layers.{n}.qkv"]
  layers.{n}.out: ["layers.{n}.out"]
  layers.{n}.mlp_norm: ["layers.{n}.mlp_norm"]
  layers.{n}.mlp.up: ["layers.{n}.mlp.up"]
  layers.{n}.mlp.down: ["layers.{n}.mlp.down"]
