"""The weights in a checkpoint's folder are the ones that are loaded, or else the user gets a warning or an error."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import acfg
from acfg.evals.identity import identify
from acfg.models.loading import load_without_weights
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


def test_one_file_beside_shards(folder, caplog):
    expected = logits(folder)
    shard(folder)
    both = fingerprint(folder)  # the two sets of weights are equal, so either is right
    (folder / SINGLE).rename(folder / "aside")
    assert fingerprint(folder) == both
    (folder / "aside").rename(folder / SINGLE)
    rewrite(folder / SINGLE, doubled)
    assert not caplog.text
    with_both, changed = logits(folder), fingerprint(folder) != both
    assert "two different sets of weights" in caplog.text
    caplog.clear()
    for file in SHARDS:  # transformers leaves the old index behind, without its shards
        (folder / file).unlink()
    single_file_logits = logits(folder)
    assert not torch.allclose(single_file_logits, expected) and not caplog.text
    is_generic = acfg.load(folder).family == "bert"  # transformers takes the file, and our network the shards
    torch.testing.assert_close(with_both, single_file_logits if is_generic else expected)
    assert changed == is_generic


def test_a_damaged_file_beside_the_shards(tiny, copy, caplog):
    shard(copy)
    (copy / SINGLE).write_bytes(b"cut short")
    assert torch.equal(logits(copy), tiny.logits(IDS)) and "The shards are used" in caplog.text


def test_a_tensor_in_two_shards(folder, caplog):
    expected = logits(folder)
    shard(folder)
    (folder / SINGLE).unlink()
    name, value = load_file(folder / SHARDS[0]).popitem()
    rewrite(folder / SHARDS[1], lambda weights: weights | {name: value})
    torch.testing.assert_close(logits(folder), expected)
    rewrite(folder / SHARDS[1], lambda weights: weights | {name: value + 1})
    found = logits(folder)
    assert f"{name} twice, with different values: {name} in {SHARDS[1]} is used" in caplog.text
    rewrite(folder / SHARDS[0], lambda weights: weights | {name: value + 1})
    torch.testing.assert_close(found, logits(folder))
    assert not torch.allclose(found, expected)


@pytest.mark.parametrize(
    ("name", "age", "warns"), [(SHARDS[0], 9, True), ("pytorch_model.bin", -9, True), ("pytorch_model.bin", 9, False)]
)
def test_unused_weight_files_get_a_warning(copy, caplog, name, age, warns):
    before, time = fingerprint(copy), (copy / SINGLE).stat().st_mtime - age
    (copy / name).touch()
    os.utime(copy / name, (time, time))
    assert fingerprint(copy) == before and (name in caplog.text) == warns


@pytest.mark.parametrize("form", ["_orig_mod.{}.{}", "module.{}.{}", "module._orig_mod.{}.{}", "{}._orig_mod.{}"])
def test_wrapper_prefixes_are_removed_from_tensor_names(folder, form):
    expected = logits(folder)
    rewrite(folder / SINGLE, lambda weights: {form.format(*name.split(".", 1)): w for name, w in weights.items()})
    torch.testing.assert_close(logits(folder), expected)


def test_weights_that_were_not_gathered(folder):
    rewrite(folder / SINGLE, lambda weights: {name: torch.empty(0) for name in weights})
    with pytest.raises(ValueError, match="ZeRO-3"):
        logits(folder)


def test_a_config_that_names_other_weights(folder, caplog):
    usual = logits(folder)
    rewrite(shutil.copy(folder / SINGLE, folder / "ema.safetensors"), doubled)
    edit_json(folder / "config.json", transformers_weights="ema.safetensors")
    before, found = fingerprint(folder), logits(folder)
    if acfg.load(folder).family == "LLaDA":
        assert torch.equal(found, usual) and "transformers_weights, which is ignored" in caplog.text
        return
    assert not torch.allclose(found, usual) and "ema.safetensors is loaded" in caplog.text
    rewrite(folder / "ema.safetensors", doubled)
    assert fingerprint(folder) != before
    edit_json(folder / "config.json", transformers_weights="adapter_model.bin")
    with pytest.raises(ValueError, match="pickled"):
        logits(folder)


def test_a_tied_model_that_stores_a_head(copy, caplog):
    edit_json(copy / "config.json", weight_tying=True)
    with_another_head = logits(copy)
    assert f"a different head, {HEAD}: it is ignored" in caplog.text
    caplog.clear()
    rewrite(copy / SINGLE, lambda weights: weights | {HEAD: weights[EMBEDDING].clone()})
    expected = logits(copy)
    rewrite(copy / SINGLE, lambda weights: {name: value for name, value in weights.items() if name != EMBEDDING})
    assert torch.equal(logits(copy), expected) and torch.equal(with_another_head, expected) and not caplog.text


def test_illadas_unused_head_gets_a_warning(small, caplog):
    folder = small("illada").folder
    caplog.clear()
    logits(folder)
    assert "lm_head.weight: it is ignored" in caplog.text


def test_the_generic_loader_warns_of_unused_tensors(copy, caplog):
    save_transformers_model(copy, "bert")
    rewrite(copy / SINGLE, lambda weights: weights | {"bert.pooler.dense.bias": torch.ones(16)})
    logits(copy)
    assert not caplog.text
    more = {"time.weight": torch.ones(2), "cls.predictions.decoder.weight": torch.ones(272, 16)}
    rewrite(copy / SINGLE, lambda weights: weights | more)
    logits(copy)
    assert "such as time.weight" in caplog.text and "a different head, which is used" in caplog.text
    edit_json(copy / "config.json", num_hidden_layers=1)
    logits(copy)
    assert "such as bert.encoder.layer.1" in caplog.text


def test_an_unmerged_adapter_among_the_weights(copy):
    rewrite(copy / SINGLE, lambda weights: weights | factors())
    with pytest.raises(ValueError, match="merge_and_unload"):
        logits(copy)


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        (factors((0,), (0,)), {}, "ZeRO-3"),
        (factors((32,), (32,)), {}, "FSDP"),
    ],
)
def test_a_damaged_adapters_error_names_the_cause(tiny_folder, tmp_path, tensors, config, cause):
    with pytest.raises(ValueError, match=cause):
        logits(tiny_folder, adapter=write_adapter(tmp_path, tensors, **config))


def test_an_empty_adapter_changes_nothing(tiny, tiny_folder, tmp_path, caplog):
    assert torch.equal(logits(tiny_folder, adapter=write_adapter(tmp_path, {})), tiny.logits(IDS))
    assert "holds no tensors" in caplog.text


@pytest.mark.parametrize(
    ("config", "warning"), [({"r": 8}, "rank 8, but its tensors have rank 2"), ({"use_dora": True}, "use_dora")]
)
def test_an_adapters_tensors_override_its_config(tiny_folder, tmp_path, caplog, config, warning):
    expected = logits(tiny_folder, adapter=write_adapter(tmp_path))
    assert torch.equal(logits(tiny_folder, adapter=write_adapter(tmp_path, **config)), expected)
    assert warning in caplog.text


def test_an_untrained_or_incomplete_adapter_gets_a_warning(tiny_folder, tmp_path, caplog):
    logits(tiny_folder, adapter=write_adapter(tmp_path))
    assert not caplog.text
    logits(tiny_folder, adapter=write_adapter(tmp_path, factors(value=0.0), target_modules=["q_proj", "v_proj"]))
    assert "looks untrained" in caplog.text and "targets v_proj, but holds no tensor" in caplog.text


def test_a_compiled_models_adapter(tiny_folder, tmp_path):
    expected = logits(tiny_folder, adapter=write_adapter(tmp_path / "plain"))
    compiled = write_adapter(tmp_path / "compiled", factors(module=f"_orig_mod.{QUERY}"))
    assert torch.equal(logits(tiny_folder, adapter=compiled), expected)


def test_an_adapter_given_as_the_model(tiny, tiny_folder, tmp_path):
    adapter = write_adapter(tmp_path, base_model_name_or_path=str(tiny_folder))
    assert torch.equal(logits(adapter), logits(tiny_folder, adapter=adapter))
    assert not torch.allclose(logits(adapter), tiny.logits(IDS))
    assert fingerprint(adapter) == fingerprint(tiny_folder, adapter=adapter)
    assert load_without_weights(str(adapter)).family == "LLaDA"
    for options in ({"adapter": adapter}, {"trust_remote_code": True}):
        with pytest.raises(ValueError, match="name its base"):
            logits(adapter, **options)
    for base, cause in ((None, "names no base"), (str(tmp_path / "gone"), "is an adapter, and its base model")):
        with pytest.raises(ValueError, match=cause):
            logits(write_adapter(tmp_path, base_model_name_or_path=base))
    shutil.copy(tiny_folder / "config.json", adapter)
    with pytest.raises(ValueError, match="an adapter and no model"):
        logits(adapter)


def test_an_adapter_beside_the_weights_is_left_out(tiny, tiny_folder, copy, caplog):
    assert torch.equal(logits(write_adapter(copy)), tiny.logits(IDS))
    assert "an adapter, which is not applied" in caplog.text and fingerprint(copy) == fingerprint(tiny_folder)


def test_transformers_applies_an_adapter_beside_the_weights(copy, caplog):
    save_transformers_model(copy, "bert")
    module, before = "bert.encoder.layer.0.attention.self.value", fingerprint(copy)
    write_adapter(copy, factors((2, 16), (16, 2), module=f"base_model.model.{module}"), target_modules=[module])
    tensors = {name: torch.randn_like(value) for name, value in load_file(copy / "adapter_model.safetensors").items()}
    save_file(tensors, copy / "adapter_model.safetensors")
    found = logits(copy)
    assert "an adapter, which is applied" in caplog.text and fingerprint(copy) != before

    (copy / "adapter_config.json").unlink()
    down, up = (tensors[f"base_model.model.{module}.lora_{part}.weight"] for part in "AB")
    rewrite(copy / SINGLE, lambda each: each | {f"{module}.weight": each[f"{module}.weight"] + 2 * up @ down})
    torch.testing.assert_close(found, logits(copy), atol=1e-4, rtol=1e-4)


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


def test_conflicting_mask_tokens_get_a_warning(copy, caplog):
    edit_json(copy / "tokenizer_config.json", mask_token="<|turn|>")
    assert acfg.load(copy).mask_id == 257 and "the mask token is <|turn|>" in caplog.text
