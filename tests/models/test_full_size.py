"""What large checkpoints need: fitting in memory, quantization and LoRA adapters."""

import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import acfg
from acfg.evals.identity import identify
from acfg.models import memory
from acfg.models.network.quantized import BLOCK, Int8GroupedLinear, Int8Linear, W8A8Linear
from acfg.models.network.transformer import compiled_stages
from tests.support import GUIDANCES, cramped, edit_json, random_ids, results_of


@pytest.mark.parametrize(
    ("family", "sizes", "weights"),
    [  # LLaDA 8B's and Dream 7B's, whose 8.02 and 7.62 billion parameters take two bytes each
        (
            "llada",
            {"d_model": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 32}
            | {"mlp_hidden_size": 12288, "vocab_size": 126464},
            "16 GB",
        ),
        (
            "dream",
            {"hidden_size": 3584, "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
            | {"intermediate_size": 18944, "vocab_size": 152064, "layer_types": None},
            "15.2 GB",
        ),
    ],
)
def test_a_model_that_cannot_fit_is_refused_from_its_config_alone(
    cli, small, tmp_path, monkeypatch, family, sizes, weights
):
    edit_json(shutil.copyfile(small(family).folder / "config.json", tmp_path / "config.json"), **sizes)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 12 * 10**9)
    status, _, errors = cli("generate", "Hi", "--device", "cpu", "--model", tmp_path)
    assert status == 2 and all(text in errors for text in (weights, "12 GB free", "--quantize int8 takes 8."))
    monkeypatch.setattr(memory, "free_bytes", lambda device: int(14.56 * 2**30))  # a T4 holds Dream's weights alone
    assert "a step needs about 0." in cli("generate", "Hi", "--device", "cpu", "--model", tmp_path)[2]
    monkeypatch.setattr(memory, "free_bytes", lambda device: 7 * 10**9)
    assert "does not fit" not in cli("generate", "Hi", "--device", "cpu", "--model", tmp_path, "--quantize", "nf4")[2]


def test_one_sequence_that_runs_out_of_memory_gets_fewer_logits_at_once(tiny_folder, monkeypatch):
    model = acfg.load(tiny_folder, device="cpu")
    head, pairs = model.runner.head, [("a" * 40, "bc")]
    expected = acfg.generate(model, "a" * 40, length=40, steps=2), acfg.loglikelihood(model, pairs)[0].value
    monkeypatch.setattr(model.runner, "head", lambda rows: head(rows) if len(rows) <= 32 else torch.empty(2**60))
    assert acfg.generate(model, "a" * 40, length=40, steps=2) == expected[0]
    model.runner.head_rows = model.runner.full_head_rows = 1000
    assert acfg.loglikelihood(model, pairs)[0].value == pytest.approx(expected[1], abs=1e-4)
    cramped(model, monkeypatch, tokens=1)
    with pytest.raises(RuntimeError, match="allocate"):
        acfg.generate(model, "a", length=4)
    assert model.runner.head_rows == 1000


def test_only_dtype_auto_falls_back_to_bfloat16(tiny, tiny_folder, monkeypatch):
    weights = sum(weight.numel() for weight in load_file(tiny_folder / "model.safetensors").values())
    monkeypatch.setattr(memory, "free_bytes", lambda device: 3 * weights)
    monkeypatch.setattr("acfg.models.hardware.working_bytes", lambda *_: 0)
    with pytest.raises(ValueError, match="--dtype bfloat16 takes"):
        acfg.load(tiny_folder, device="cpu", dtype="float32")
    monkeypatch.setattr("acfg.models.network.linear.UPCAST_CHUNK_ELEMENTS", 100)
    for is_fast in (True, False):
        monkeypatch.setattr("acfg.models.network.linear.HAS_FAST_BFLOAT16", is_fast)
        model, ids = acfg.load(tiny_folder, device="cpu"), random_ids(12)
        assert model.dtype == torch.bfloat16 and (model.logits(ids) - tiny.logits(ids)).abs().mean() < 0.2


def test_free_memory_respects_cgroup_limits(tmp_path):
    files = {
        "membership": "4:memory:/old\n1:cpu:/\n0::/job/step\n",
        "job/step/memory.max": "max\n",
        "job/memory.max": "1000\n",
        "job/memory.stat": "anon 300\nfile 600\n",
        "memory/old/memory.limit_in_bytes": "500\n",
        "memory/old/memory.stat": "total_rss 100\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory._cgroup_free_bytes(tmp_path, tmp_path / "membership")) == [400, 700]
    assert memory.free_bytes(torch.device("cpu")) > 10**6


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0}, {"cache": "dual", "block": 3}])
def test_a_batch_that_runs_out_of_memory_shrinks(tiny, monkeypatch, caplog, settings):
    prompts, pairs = [random_ids(4 + 2 * i, i) for i in range(9)], [(random_ids(9, i), random_ids(4)) for i in range(3)]
    texts, scores = acfg.generate(tiny, prompts, length=6, **settings), acfg.loglikelihood(tiny, pairs)
    cramped(tiny, monkeypatch, tokens=45)
    assert acfg.generate(tiny, prompts, length=6, **settings) == texts and "ran out of memory" in caplog.text
    for shrunk, whole in zip(acfg.loglikelihood(tiny, pairs), scores, strict=True):
        assert (shrunk.value, shrunk.passes) == (pytest.approx(whole.value, abs=1e-4), whole.passes)
    with pytest.raises(RuntimeError, match="allocate"):
        acfg.generate(tiny, [random_ids(50)] * 2, length=6)


@pytest.mark.parametrize("family", ["llada", "dream", "a2d-qwen3"])
def test_int8_is_the_network_with_rounded_weights(small, family, tmp_path, monkeypatch):
    folder = shutil.copytree(small(family).folder, tmp_path / "mdlm")
    monkeypatch.setitem(BLOCK, "cpu", 1000)
    quantized, exact = (acfg.load(folder, device="cpu", quantize=kind) for kind in ("int8", None))
    for path in folder.glob("model*.safetensors"):
        weights = {name: weight.float() for name, weight in load_file(path).items()}
        for name, weight in weights.items():
            if weight.ndim == 2 and "wte" not in name and "embed" not in name:
                step = weight.abs().amax(1, keepdim=True) / 127.5
                weights[name] = (weight * (1 / step)).round().clamp(-128, 127) * step
        save_file(weights, path)
    ids = random_ids(20)
    error = (quantized.logits(ids) - exact.logits(ids)).abs().max()
    assert (quantized.logits(ids) - acfg.load(folder, device="cpu").logits(ids)).abs().max() < error / 20
    assert all(acfg.generate(quantized, [ids], g, length=4, cache="weak")[0].passes for g in GUIDANCES)


@pytest.mark.parametrize("family", ["llada", "dream", "llada2.0"])
def test_nf4_is_the_network_with_bitsandbytes_rounded_weights(small, family, monkeypatch):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    monkeypatch.setattr("acfg.models.checkpoint.weights.packed", lambda weight: weight)
    load, ids = partial(acfg.load, small(family).folder, "cpu", "float32"), random_ids(20)
    quantized, rounded = load(quantize="nf4"), load()
    error = (quantized.logits(ids) - rounded.logits(ids)).abs().max()
    for name, weight in rounded.runner.network.layers.named_parameters():
        for matrix in weight.view(-1, *weight.shape[-2:]) if weight.ndim > 1 and "router" not in name else ():
            matrix.data.copy_(dequantize_4bit(*quantize_4bit(matrix.data, blocksize=64, quant_type="nf4")))
    assert (quantized.logits(ids) - rounded.logits(ids)).abs().max() < error / 100
    options = {"length": 8, "speed": "fast", "stop_at_eos": False}
    assert acfg.generate(quantized, [ids], **options) == acfg.generate(rounded, [ids], **options)


def test_nf4_merges_an_adapter_first(small, tmp_path):
    base, ids = small("dream").folder, random_ids(20)
    adapter, merged = peft_adapter(base, tmp_path, target_modules=["q_proj", "down_proj"])
    adapted, other = acfg.load(base, "cpu", adapter=adapter, quantize="nf4"), acfg.load(merged, "cpu", quantize="nf4")
    distance = (adapted.logits(ids) - acfg.load(base, "cpu", quantize="nf4").logits(ids)).norm()
    assert adapted.dtype == torch.bfloat16 and (adapted.logits(ids) - other.logits(ids)).norm() < distance / 4


@pytest.mark.parametrize("family", ["llada-moe", "llada2.0"])
def test_int8_covers_the_experts(small, family):
    quantized, ids = acfg.load(small(family).folder, device="cpu", quantize="int8"), random_ids(20)
    experts = [module for name, module in quantized.runner.network.named_modules() if ".experts_" in name]
    assert experts and all(module.values.dtype == torch.int8 and not [*module.parameters()] for module in experts)
    assert 0 < (quantized.logits(ids) - small(family).model.logits(ids)).abs().median() < 0.1


def test_int8_experts_are_the_product_with_rounded_weights(monkeypatch):
    monkeypatch.setitem(BLOCK, "cpu", 2 * 16 * 8)  # two experts at a time
    torch.manual_seed(0)
    weights, x, owners = torch.randn(6, 16, 8), torch.randn(7, 8), [0, 0, 2, 3, 3, 3, 5]
    step = weights.abs().amax(-1, keepdim=True) / 127
    expected = torch.stack([((weights / step).round() * step)[e] @ row for e, row in zip(owners, x, strict=True)])
    found = Int8GroupedLinear(weights)(x, torch.tensor([2, 2, 3, 6, 6, 7], dtype=torch.int32))
    torch.testing.assert_close(found, expected)


@pytest.fixture(params=["onednn", "torch"])
def w8a8_product(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr("acfg.models.network.quantized.IS_X86", False)


def test_w8a8_keeps_small_channels_beside_an_outlier(w8a8_product):
    torch.manual_seed(0)
    weight, x = torch.randn(48, 64), torch.randn(5, 64)
    x[:, 3], weight[:, 3] = 60, weight[:, 3] / 60
    step = x.abs().amax(1, keepdim=True) / 127
    error, plain_error = (
        (y - x @ weight.T).norm() for y in (W8A8Linear(weight)(x), (x / step).round() * step @ weight.T)
    )
    assert error < plain_error / 1.5


def test_w8a8_does_not_saturate_on_its_largest_values(w8a8_product):
    weight = torch.zeros(16, 64)
    weight[:, ::16] = 1  # after the rotation, all weights are at their limit, and so are these inputs
    torch.testing.assert_close(W8A8Linear(weight)(weight * 3), weight * 3 @ weight.T, rtol=0.02, atol=0)


def test_w8a8_gives_a_row_the_same_result_in_any_batch(w8a8_product):
    torch.manual_seed(0)
    layer, x = W8A8Linear(torch.randn(48, 64)), torch.randn(7, 64) * torch.tensor([0, 1, 1, 1e-3, 1e3, 1, 1])[:, None]
    assert layer(x).equal(torch.cat([layer(row[None]) for row in x])) and not layer(x)[0].any()
    x[2, 0] = torch.nan
    assert layer(x).isnan().any(1).tolist() == [False, False, True, False, False, False, False]


@pytest.mark.parametrize("family", ["llada", "dream", "llada-moe", "sdar"])
def test_w8a8_stays_near_the_float_network(small, family, w8a8_product):
    quantized, ids = acfg.load(small(family).folder, device="cpu", quantize="w8a8"), random_ids(20)
    exact = small(family).model.logits(ids)
    assert 0 < (quantized.logits(ids) - exact).abs().median() < 0.1 * exact.std()
    assert all(acfg.generate(quantized, [ids], g, length=4, cache="weak")[0].passes for g in GUIDANCES)


def test_w8a8_compiles_only_with_torchs_product(tiny_folder, monkeypatch):
    with pytest.raises(ValueError, match="leave out compile"):
        acfg.load(tiny_folder, device="cpu", quantize="w8a8", compile=True)
    monkeypatch.setattr("acfg.models.network.quantized.IS_X86", False)
    monkeypatch.setattr("acfg.models.native.compiled_stages", lambda arch: compiled_stages(arch, "eager"))
    compiled, eager = (acfg.load(tiny_folder, device="cpu", quantize="w8a8", compile=on) for on in (True, False))
    torch.testing.assert_close(compiled.logits(random_ids(9)), eager.logits(random_ids(9)))


def test_int8_does_not_overflow_float16():
    x = torch.full((1, 1), 600.0).half()
    assert float(Int8Linear(torch.full((1, 1), 0.05).half())(x)) == pytest.approx(30, rel=0.01)


def test_code_that_is_never_run_does_not_change_a_models_identity(tiny, copy):
    (copy / "modeling_llada.py").write_text("")
    assert identify(acfg.load(copy, device="cpu"), "")["fingerprint"] == identify(tiny, "")["fingerprint"]


def test_int8_results_are_not_reused_as_exact_ones(cli, tiny_folder, tmp_path):
    command = ["eval", "--model", tiny_folder, "--tasks", "sudoku_generated:12", "--limit", 1, "--length", 2]
    assert cli(*command, "--out", tmp_path)[0] == cli(*command, "--out", tmp_path, "--quantize", "int8")[0] == 0
    assert len(list(tmp_path.glob("answers/*"))) == 2 and results_of(tmp_path)["model"]["quantize"] == "int8"
    assert "unknown quantize 'int4'" in cli(*command, "--out", tmp_path, "--quantize", "int4")[2]


def modules_of(folder):
    """A torch module with the checkpoint's names and weights, which is all that PEFT looks at."""
    root = nn.Module()
    weights = {name: w.float() for path in folder.glob("model*.safetensors") for name, w in load_file(path).items()}
    for name, weight in ((name, w) for name, w in weights.items() if name.endswith(".weight")):
        *parents, last, _ = name.split(".")
        holder = root
        for parent in parents:
            if not hasattr(holder, parent):
                holder.add_module(parent, nn.Module())
            holder = getattr(holder, parent)
        if weight.ndim == 1 or last in ("wte", "embed_tokens", "word_embeddings"):
            holder.add_module(last, nn.RMSNorm(len(weight)) if weight.ndim == 1 else nn.Embedding(*weight.shape))
        else:
            holder.add_module(last, nn.Linear(*weight.shape[::-1], bias=name.replace(".weight", ".bias") in weights))
    for name in (name for name in weights if name.endswith(".expert_bias")):
        root.get_submodule(name.removesuffix(".expert_bias")).register_buffer("expert_bias", weights[name])
    root.load_state_dict(weights)
    return root


def peft_adapter(base, tmp_path, **config):
    """An adapter that PEFT wrote, and the checkpoint that PEFT gets by merging it."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    adapted = get_peft_model(modules_of(base), LoraConfig(r=4, lora_alpha=6, **config))
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    merged = shutil.copytree(base, tmp_path / "merged", ignore=shutil.ignore_patterns("model*.safetensors*"))
    save_file(adapted.merge_and_unload().state_dict(), merged / "model.safetensors")
    return tmp_path / "adapter", merged


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llada", {"target_modules": ["q_proj", "v_proj"]}),
        (
            "llada",
            {"target_modules": ["wte", "k_proj", "attn_out", "ff_proj", "up_proj", "ff_out"], "use_rslora": True},
        ),
        ("dream", {"target_modules": ["q_proj", "up_proj"], "modules_to_save": ["lm_head"], "bias": "all"}),
        (
            "dream",
            {"target_modules": ["k_proj", "o_proj"], "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"o_proj": 9}},
        ),
        ("dream", {"target_modules": ["v_proj", "down_proj"], "use_dora": True}),
        ("sdar", {"target_modules": ["q_proj", "gate_proj"]}),
        ("llada2.0", {"target_modules": ["query_key_value", "dense", "up_proj"]}),  # the experts' too
    ],
)
def test_an_adapter_merges_as_peft_merges_it(small, family, config, tmp_path, monkeypatch):
    monkeypatch.setattr("acfg.models.checkpoint.lora.MERGE_CHUNK_ELEMENTS", 500)
    base, ids = small(family).folder, random_ids(20)
    adapter, merged = peft_adapter(base, tmp_path, **config)
    ours, theirs, plain = (
        acfg.load(f, device="cpu", adapter=a) for f, a in ((base, adapter), (merged, None), (base, None))
    )
    torch.testing.assert_close(ours.logits(ids), theirs.logits(ids), atol=2e-4, rtol=0)
    assert (ours.logits(ids) - plain.logits(ids)).abs().max() > 0.05
    assert identify(ours, "")["fingerprint"] != identify(plain, "")["fingerprint"]


def test_an_adapter_that_cannot_be_merged_is_refused(cli, small, tiny_folder, tmp_path):
    def refusal(model):
        status, _, errors = cli("generate", "Hi", "--model", model, "--adapter", adapter, "--length", 2)
        return status and errors

    adapter, _ = peft_adapter(tiny_folder, tmp_path, target_modules=["q_proj", "up_proj"])
    assert not refusal(tiny_folder)
    assert "this model does not have" in refusal(small("dream").folder)
    assert "made for another model" in refusal(small("llada").folder)
    edit_json(adapter / "adapter_config.json", init_lora_weights="pissa")
    assert "pissa" in refusal(tiny_folder)
    edit_json(adapter / "adapter_config.json", init_lora_weights=True)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    assert "pickled weights are never loaded" in refusal(tiny_folder)


def test_another_tools_tensor_names_get_a_clear_error(copy):
    weights = load_file(copy / "model.safetensors")
    save_file({f"blk.{i}.weight": weight for i, weight in enumerate(weights.values())}, copy / "model.safetensors")
    with pytest.raises(ValueError, match=r"other names .* they include blk\.0\.weight, .* expects model\.transformer"):
        acfg.load(copy, device="cpu")
