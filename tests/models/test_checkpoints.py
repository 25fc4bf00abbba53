"""The weights in a checkpoint's folder are the ones that are loaded, or else an error says how to choose."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import acfg
from acfg.evals.identity import identify
from acfg.models.loading import Checkpoint
from tests.models.test_loading import save_transformers_model
from tests.support import edit_json

IDS = [1, 2, 3]
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
EMBEDDING, HEAD = "model.transformer.wte.weight", "model.transformer.ff_out.weight"
QUERY = "base_model.model.model.transformer.blocks.0.q_proj"


def logits(folder, **options):
    return acfg.load(folder, device="cpu", **options).logits(IDS)


def fingerprint(folder, **options):
    return identify(acfg.load(folder, device="cpu", **options), "")["fingerprint"]


def rewrite(path, change):
    save_file(change({name: value.clone() for name, value in load_file(path).items()}), path, {"format": "pt"})


def doubled(weights):
    return {name: 2 * value for name, value in weights.items()}


def shard(folder):
    """Writes the weights again as two shards, and leaves the single file."""
    weights = load_file(folder / SINGLE)
    weight_map = {name: SHARDS[i % 2] for i, name in enumerate(weights)}
    for file in SHARDS:
        save_file(
            {name: weights[name] for name in weight_map if weight_map[name] == file}, folder / file, {"format": "pt"}
        )
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def write_adapter(folder, tensors=None, **config):
    folder.mkdir(exist_ok=True)
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]} | config
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(factors() if tensors is None else tensors, folder / "adapter_model.safetensors")
    return folder


def factors(down=(2, 32), up=(32, 2), value=0.1, module=QUERY):
    return {f"{module}.lora_A.weight": torch.ones(down), f"{module}.lora_B.weight": torch.full(up, value)}


@pytest.fixture(params=["native", "generic"])
def folder(request, copy):
    if request.param == "generic":
        save_transformers_model(copy, "bert")
    return copy


def test_one_file_beside_shards(folder):
    expected = logits(folder)
    shard(folder)
    assert torch.equal(logits(folder), expected)  # the two sets of weights are equal, so either is right
    rewrite(folder / SINGLE, doubled)
    with pytest.raises(ValueError, match="two different sets of weights"):
        logits(folder)
    (folder / INDEX).rename(folder / "aside")
    with pytest.raises(ValueError, match="two different sets of weights"):
        logits(folder)
    (folder / "aside").rename(folder / INDEX)
    for file in SHARDS:  # transformers leaves the old index behind, without its shards
        (folder / file).unlink()
    assert not torch.allclose(logits(folder), expected)


def test_a_damaged_file_beside_the_shards(copy):
    shard(copy)
    (copy / SINGLE).write_bytes(b"cut short")
    with pytest.raises(ValueError, match=f"{SINGLE} is truncated"):
        logits(copy)


def test_a_tensor_in_two_shards(folder):
    expected = logits(folder)
    shard(folder)
    (folder / SINGLE).unlink()
    name, value = load_file(folder / SHARDS[0]).popitem()
    rewrite(folder / SHARDS[1], lambda weights: weights | {name: value})
    torch.testing.assert_close(logits(folder), expected)
    rewrite(folder / SHARDS[1], lambda weights: weights | {name: value + 1})
    with pytest.raises(ValueError, match=f"{name} twice with different values"):
        logits(folder)


@pytest.mark.parametrize(("change", "age", "is_refused"), [(doubled, -9, True), (doubled, 9, False), (dict, -9, False)])
def test_newer_pickled_weights_that_differ_are_refused(tiny, copy, change, age, is_refused):
    time = (copy / SINGLE).stat().st_mtime - age
    torch.save({name: w.clone() for name, w in change(load_file(copy / SINGLE)).items()}, copy / "pytorch_model.bin")
    os.utime(copy / "pytorch_model.bin", (time, time))
    if is_refused:
        with pytest.raises(ValueError, match=r"two different sets.*pytorch_model\.bin"):
            logits(copy)
    else:
        assert torch.equal(logits(copy), tiny.logits(IDS))


@pytest.mark.parametrize("form", ["_orig_mod.{}.{}", "module.{}.{}", "module._orig_mod.{}.{}", "{}._orig_mod.{}"])
def test_wrapper_prefixes_are_removed_from_tensor_names(folder, form):
    expected = logits(folder)
    rewrite(folder / SINGLE, lambda weights: {form.format(*name.split(".", 1)): w for name, w in weights.items()})
    torch.testing.assert_close(logits(folder), expected)


def test_weights_that_were_not_gathered(folder):
    rewrite(folder / SINGLE, lambda weights: {name: torch.empty(0) for name in weights})
    with pytest.raises(ValueError, match="ZeRO-3"):
        logits(folder)


def test_a_config_that_names_other_weights(folder):
    edit_json(folder / "config.json", transformers_weights="ema.safetensors")
    with pytest.raises(ValueError, match="transformers_weights"):
        logits(folder)


def test_a_tied_model_that_stores_a_head(copy, caplog):
    edit_json(copy / "config.json", weight_tying=True)
    with pytest.raises(ValueError, match="hold a different head"):
        logits(copy)
    rewrite(copy / SINGLE, lambda weights: weights | {HEAD: weights[EMBEDDING].clone()})
    expected = logits(copy)
    rewrite(copy / SINGLE, lambda weights: {name: value for name, value in weights.items() if name != EMBEDDING})
    assert torch.equal(logits(copy), expected) and not caplog.text


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        ({"time.weight": torch.ones(2)}, {}, "time.weight, which its network does not use"),
        ({"cls.predictions.decoder.weight": torch.ones(272, 16)}, {}, "a different head"),
        ({}, {"num_hidden_layers": 1}, "bert.encoder.layer.1"),
    ],
)
def test_the_generic_loader_refuses_tensors_that_it_would_leave_out(copy, tensors, config, cause):
    save_transformers_model(copy, "bert")
    rewrite(copy / SINGLE, lambda weights: weights | {"bert.pooler.dense.bias": torch.ones(16)})
    logits(copy)
    rewrite(copy / SINGLE, lambda weights: weights | tensors)
    edit_json(copy / "config.json", **config)
    with pytest.raises(ValueError, match=cause):
        logits(copy)


def test_an_unmerged_adapter_among_the_weights(copy):
    rewrite(copy / SINGLE, lambda weights: weights | factors())
    with pytest.raises(ValueError, match="merge_and_unload"):
        logits(copy)


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        (factors((0,), (0,)), {}, "ZeRO-3"),
        (factors((32,), (32,)), {}, "FSDP"),
        ({}, {}, "holds no tensors"),
        (factors(), {"r": 8}, "which have rank 2"),
        (factors(), {"use_dora": True}, "use_dora"),
        (factors(value=0.0), {}, "is zero"),
        (factors(), {"lora_alpha": 0}, "is zero"),
        (factors(), {"target_modules": ["q_proj", "v_proj"]}, "targets v_proj, but holds no tensor"),
    ],
)
def test_a_damaged_adapters_error_names_the_cause(tiny_folder, tmp_path, tensors, config, cause):
    with pytest.raises(ValueError, match=cause):
        logits(tiny_folder, adapter=write_adapter(tmp_path, tensors, **config))


def test_an_adapter_with_another_template_needs_a_choice(tiny_folder, tmp_path):
    adapter = write_adapter(tmp_path)
    for file in tiny_folder.glob("tokenizer*"):
        shutil.copy(file, adapter)
    expected = logits(tiny_folder, adapter=adapter)
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    with pytest.raises(ValueError, match="choose with --tokenizer"):
        logits(tiny_folder, adapter=adapter)
    assert torch.equal(logits(tiny_folder, adapter=adapter, tokenizer=adapter), expected)


def test_a_compiled_models_adapter(tiny_folder, tmp_path):
    expected = logits(tiny_folder, adapter=write_adapter(tmp_path / "plain"))
    compiled = write_adapter(tmp_path / "compiled", factors(module=f"_orig_mod.{QUERY}"))
    assert torch.equal(logits(tiny_folder, adapter=compiled), expected)


def test_an_adapter_given_as_the_model(tiny, tiny_folder, tmp_path):
    adapter = write_adapter(tmp_path, base_model_name_or_path=str(tiny_folder))
    assert torch.equal(logits(adapter), logits(tiny_folder, adapter=adapter))
    assert not torch.allclose(logits(adapter), tiny.logits(IDS))
    assert fingerprint(adapter) == fingerprint(tiny_folder, adapter=adapter)
    assert Checkpoint(str(adapter)).without_weights().family == "LLaDA"
    for options in ({"adapter": adapter}, {"trust_remote_code": True}):
        with pytest.raises(ValueError, match="name its base"):
            logits(adapter, **options)
    for base, cause in ((None, "names no base"), (str(tmp_path / "gone"), "is an adapter, and its base model")):
        with pytest.raises(ValueError, match=cause):
            logits(write_adapter(tmp_path, base_model_name_or_path=base))
    shutil.copy(tiny_folder / "config.json", adapter)
    with pytest.raises(ValueError, match="an adapter and no model"):
        logits(adapter)


def test_an_adapter_beside_the_weights_needs_a_choice(folder):
    with pytest.raises(ValueError, match="both a model and an adapter"):
        logits(write_adapter(folder))


def test_an_adapter_beside_the_weights_is_left_out_when_asked(tiny, tiny_folder, copy, cli):
    assert torch.equal(logits(write_adapter(copy), adapter="none"), tiny.logits(IDS))
    assert fingerprint(copy, adapter="none") == fingerprint(tiny_folder)
    flags = ["--model", copy, "--adapter", copy, "--guidance", "model", "--weak-model", copy]
    assert cli("generate", "Hi", "--length", 2, *flags)[0] == 0


def test_an_adapter_beside_the_weights_is_merged_when_asked(tiny_folder, copy, tmp_path):
    expected = logits(tiny_folder, adapter=write_adapter(tmp_path / "apart"))
    assert torch.equal(logits(copy, adapter=write_adapter(copy)), expected)


def test_a_token_without_an_embedding(copy):
    tokenizer = Tokenizer.from_file(str(copy / "tokenizer.json"))
    tokenizer.add_tokens([f"<new{i}>" for i in range(20)])
    tokenizer.save(str(copy / "tokenizer.json"))
    model = acfg.load(copy, device="cpu")
    assert acfg.generate(model, "Hi", length=2)
    for prompt, guidance in (("<new19>", None), ("Hi", acfg.NegativePrompt("<new19>"))):
        with pytest.raises(ValueError, match="'<new19>', but the weights have no embedding"):
            acfg.generate(model, prompt, guidance, length=2)
    with pytest.raises(ValueError, match="ids up to 279"):
        acfg.generate(acfg.wrap(torch.nn.Embedding(272, 272), model.tokenizer), "<new19>", length=2)


def test_conflicting_mask_tokens_are_refused(copy):
    edit_json(copy / "tokenizer_config.json", mask_token="<|turn|>")
    with pytest.raises(ValueError, match=r"mask_token_id 257, but the mask token of .* is <\|turn\|>"):
        acfg.load(copy)
    assert acfg.wrap(print, copy, mask_id=257).mask_id == 257


@pytest.mark.parametrize(
    ("name", "is_chat"), [("Dream-v0-Base-7B", False), ("Dream-v0-Instruct-7B", True), ("dream-base-sft", True)]
)
def test_a_base_model_gets_no_chat_template(small, tmp_path, cli, name, is_chat):
    folder = shutil.copytree(small("dream").folder, tmp_path / name)
    model = acfg.load(folder, device="cpu")
    expected = acfg.generate(small("dream").model, "Hi", length=6, chat=is_chat)
    assert model.tokenizer.is_chat == is_chat and acfg.generate(model, "Hi", length=6) == expected
    assert acfg.generate(model, "Hi", length=6, chat=not is_chat) != expected


def test_real_esm_scores_as_transformers_does():
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    name = "facebook/esm2_t6_8M_UR50D"
    model, theirs = acfg.load(name, device="cpu"), AutoTokenizer.from_pretrained(name)
    assert model.tokenizer.encode("MKT AYJ") == theirs.encode("MKT AYJ", add_special_tokens=False)
    ids = torch.tensor([theirs.encode("MKTAYIAK<mask>RQ")])
    expected = AutoModelForMaskedLM.from_pretrained(name)(ids).logits[0, 9].log_softmax(-1)[theirs.get_vocab()["Q"]]
    (result,) = acfg.loglikelihood(model, [("MKTAYIAK", "Q")], None, suffix="RQ")
    assert result.value == pytest.approx(expected.item(), abs=1e-4)
    assert acfg.generate(model, "MKT[MASK]YI", infill=True)[0].text.startswith("MKT")
