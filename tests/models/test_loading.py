import json
import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file, save_file

import acfg
from tests.support import edit_json, plain_ids, random_ids

REMOTE_CODE = """
from transformers import BertConfig, BertForMaskedLM

class OwnConfig(BertConfig):
    model_type = "own"

class OwnModel(BertForMaskedLM):
    config_class = OwnConfig
"""
SIZES = {
    "vocab_size": 272,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}


def save_transformers_model(folder, kind, **config):
    """Replaces the network in `folder`, and keeps its tokenizer."""
    from transformers import AutoConfig, AutoModelForMaskedLM

    torch.manual_seed(0)
    network = AutoModelForMaskedLM.from_config(AutoConfig.for_model(kind, initializer_range=0.5, **SIZES, **config))
    network.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", mask_token="<|mdm_mask|>", tokenizer_class="PreTrainedTokenizerFast")
    return torch.no_grad()(lambda ids: network.eval()(torch.as_tensor(ids)[None]).logits[0])


def test_shards_are_read_through_the_index(copy, tiny):
    weights = load_file(copy / "model.safetensors")
    homes = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(weights)}
    for shard in set(homes.values()):
        save_file({name: value for name, value in weights.items() if homes[name] == shard}, copy / shard)
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (copy / "model.safetensors").unlink()
    assert torch.equal(acfg.load(copy, device="cpu").logits([1, 2, 3]), tiny.logits([1, 2, 3]))


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_a_deep_copy_works_like_the_original(tiny_folder, options):
    model, prompt = acfg.load(tiny_folder, device="cpu", **options), "Spell <|mdm_mask|> and <|endoftext|>"
    twin = deepcopy(model)
    assert twin.tokenizer.encode(prompt) == model.tokenizer.encode(prompt)
    assert acfg.generate(twin, prompt, length=4, cache="weak") == acfg.generate(model, prompt, length=4, cache="weak")
    twin.max_length = 5
    assert model.max_length == 4096


def test_a_torch_without_private_operators_runs_the_plain_path(tiny, tiny_folder):
    script = f"""
import types, torch
torch.ops.mkl = torch.ops.mkldnn = types.SimpleNamespace()
del torch.cpu.get_capabilities
import acfg
model = acfg.load({str(tiny_folder)!r}, device="cpu")
assert not any(weight.is_mkldnn for weight in model.runner.network.parameters())
print(acfg.generate(model, "Hi", length=4)[0].ids)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == f"{acfg.generate(tiny, 'Hi', length=4)[0].ids}\n", done.stderr


def test_bfloat16_is_close(tiny, tiny_folder):
    half = acfg.load(tiny_folder, device="cpu", dtype="bfloat16")
    assert half.dtype == torch.bfloat16
    assert 0 < (half.logits(random_ids(9)) - tiny.logits(random_ids(9))).abs().mean() < 0.2
    assert len(acfg.generate(half, "Hi", length=4, stop_at_eos=False)[0].ids) == 4


def test_modernbert_as_transformers_5_saves_it(copy):
    ids = {f"{role}_token_id": 256 for role in ("pad", "eos", "bos", "cls", "sep")}
    network = save_transformers_model(copy, "modernbert", local_attention=8, **ids)
    model = acfg.load(copy, device="cpu")
    assert model.family == "ModernBERT"
    torch.testing.assert_close(model.logits(random_ids(30)), network(random_ids(30)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "limit"), [("bert", 64), ("roberta", 62)])
def test_other_masked_lms_run_through_the_adapter(copy, kind, limit):
    network = save_transformers_model(copy, kind, max_position_embeddings=64)
    model, shape = acfg.load(copy, device="cpu"), {"length": 6, "steps": 6, "block": 3}
    prompts = [random_ids(3), random_ids(11), random_ids(limit - 6)]
    results = acfg.generate(model, prompts, stop_at_eos=False, **shape)
    assert [r.ids for r in results] == [plain_ids(model, network, p, acfg.Adaptive(), **shape) for p in prompts]
    assert model.max_length == limit
    with pytest.raises(ValueError, match="own networks"):
        acfg.generate(model, "Hi", cache="dual")


def test_real_roberta():
    model = acfg.load("FacebookAI/roberta-base", device="cpu")
    assert acfg.generate(model, "The capital of France is [MASK].", infill=True)[0].text.endswith(" Paris.")
    assert model.mask_id not in model.tokenizer.encode("a <mask> b")


def test_remote_code_runs_only_when_trusted(copy, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    network = save_transformers_model(copy, "bert")
    ran = tmp_path / "ran"
    (copy / "own.py").write_text(f"open({str(ran)!r}, 'w').close()\n{REMOTE_CODE}")
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForMaskedLM": "own.OwnModel"}
    edit_json(copy / "config.json", model_type="own", auto_map=auto_map)
    with pytest.raises(ValueError, match="--trust-remote-code"):
        acfg.load(copy)
    assert not ran.exists()
    model = acfg.load(copy, device="cpu", trust_remote_code=True)
    assert ran.exists()
    torch.testing.assert_close(model.logits([4, 5, 6]), network([4, 5, 6]))


def test_chat_templates_are_sandboxed(copy):
    (copy / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(ValueError, match="unsafe"):
        acfg.generate(acfg.load(copy), "Hi")


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def remove_mask_token(folder):
    edit_json(folder / "config.json", mask_token_id=None)
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace("mdm_mask", "other"))


def index(**weight_map):
    def damage(folder):
        (folder / "model.safetensors").unlink()
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    return damage


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (truncate, "model.safetensors is truncated"),
        (remove_mask_token, "no mask token"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "pickled"),
        (lambda folder: (folder / "config.json").unlink(), "config.json is missing"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json cannot be read"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "tokenizer"),
        (index(a="../model.safetensors"), "outside its folder"),
        (index(a="model-2.safetensors"), "model-2.safetensors is missing"),
        (config(n_layers=3), "lack model.transformer.blocks.2"),
        (config(n_layers=1), "which config.json does not describe"),
        (config(mlp_hidden_size=48), "ff_proj.weight has shape"),
        (config(d_model="wide"), "d_model"),
        (config(alibi=True), "alibi=True"),
        (config(scale_logits=True), "scale_logits"),
        (config(model_type="gpt2"), "not a masked language model"),
    ],
)
def test_a_damaged_checkpoints_error_names_the_cause(copy, cli, damage, cause):
    damage(copy)
    status, output, errors = cli("generate", "Hi", "--model", copy)
    assert (status, output) == (2, "")
    assert cause in errors and len(errors.splitlines()) <= 2


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"),
    [(1, True, ("cuda", "bfloat16")), (0, True, ("mps", "float32")), (0, False, ("cpu", "float32"))],
)
def test_auto_prefers_cuda_then_mps(monkeypatch, cuda, mps, expected):
    from acfg.models.hardware import choose_device, choose_dtype

    monkeypatch.setattr("torch.cuda.is_available", lambda: bool(cuda))
    monkeypatch.setattr("torch.cuda.device_count", lambda: cuda)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: mps)
    device = choose_device("auto")
    assert (device.type, choose_dtype("auto", device)) == (expected[0], getattr(torch, expected[1]))
