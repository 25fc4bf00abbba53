"""Our networks, tokenizers and samplers against the values that the models' own code gives."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

import acfg
from acfg.models.checkpoint.families import find_family
from acfg.models.checkpoint.tokenizer_files import load_tokenizer
from acfg.models.checkpoint.weights import stored_names
from acfg.models.network.transformer import Network, grouped_product
from acfg.models.tokenizer import unescape
from tests.support import FAMILIES, asset, upstream

REAL = {
    "LLaDA-8B-Base": 8_015_581_184,
    "LLaDA-8B-Instruct": 8_015_581_184,
    "LLaDA-1.5": 8_015_581_184,
    "Dream-v0-Base-7B": 7_615_616_512,
    "Dream-v0-Instruct-7B": 7_615_616_512,
    "LLaDA-MoE-7B-A1B-Base": 7_356_880_896,
    "iLLaDA-8B-Instruct": 8_250_462_208,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits(family):
    model, expected = upstream(family)
    tensors = load_file(asset(f"checkpoints/{family}/expected.safetensors"))
    for i in range(3):
        logits = tensors[f"logits.{i}"]
        if expected["logit_shift"]:
            logits = torch.cat([logits[:1], logits[:-1]])
        torch.testing.assert_close(model.logits(tensors[f"input_ids.{i}"]), logits, atol=1e-3, rtol=0)


def check_tokenizer(tokenizer, expected):
    assert len(tokenizer) == expected["length"]
    for case in expected["strings"]:
        assert tokenizer._encode_rendered(case["text"]) == case["ids"]
        assert tokenizer.decode(case["ids"], skip_special=False) == case["decoded"]
        # Dream's own class keeps <|im_end|>, though its files call that token special.
        assert tokenizer.decode(case["ids"]) == case["decoded_skip_special"].replace("<|im_end|>", "")
        if case["decoded"] == case["decoded_skip_special"]:
            assert tokenizer.encode(case["text"]) == case["ids"]
        else:  # users' text that spells a special token stays text
            assert tokenizer.decode(tokenizer.encode(case["text"])) == case["decoded"]
    for case in expected["chats"]:
        arguments = case["messages"], case["add_generation_prompt"]
        options = {"enable_thinking": True} | case["template_kwargs"]
        assert unescape(tokenizer._render(*arguments, **options)) == case["text"]
        assert tokenizer._encode_rendered(tokenizer._render(*arguments, **options)) == case["ids"]
        if case["add_generation_prompt"]:
            assert tokenizer.encode_chat(case["messages"], **options) == case["ids"]


@pytest.mark.parametrize("family", FAMILIES)
def test_tokenizer(family):
    model, expected = upstream(family)
    check_tokenizer(model.tokenizer, expected["tokenizer"])
    special = expected["special_ids"]
    assert model.mask_id == special["mask"]
    assert model.tokenizer.end_ids >= {special["eos"], special["end_of_turn"]}
    assert model.tokenizer.prefix == ([special["bos"]] if family == "dream" else [])
    assert model.tokenizer.is_chat


def test_a2d_is_prompted_with_an_empty_think_block():
    tokenizer = upstream("a2d-qwen3")[0].tokenizer
    assert tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "Hi"}])).endswith("</think>\n\n")


def test_dreams_real_tokenizer():
    folder = asset("checkpoints/real-configs/Dream-v0-Instruct-7B")
    config = json.loads((folder / "config.json").read_text())
    tokenizer = load_tokenizer(folder, config, find_family(config))
    check_tokenizer(tokenizer, json.loads((folder / "expected_tokenizer.json").read_text()))
    assert (tokenizer.mask_id, tokenizer.prefix, tokenizer.end_ids) == (151666, [151665], {151643, 151645})


@pytest.mark.parametrize(("name", "is_chat"), [("LLaDA-8B-Base", False), ("LLaDA-8B-Instruct", True)])
def test_llada_base_and_instruct_are_distinguished_by_their_files(name, is_chat, tmp_path):
    source = asset(f"checkpoints/real-configs/{name}")
    folder = shutil.copytree(source, tmp_path / "Instruct-Base", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    # The real vocabulary is not at hand: filler pieces put the real added tokens at their real ids.
    stand_in = json.loads(Tokenizer.from_file(str(asset("checkpoints/llada/tokenizer.json"))).to_str())
    pieces = stand_in["model"]["vocab"]
    pieces |= {f"filler{i}": i for i in range(len(pieces), 126080)}
    (folder / "tokenizer.json").write_text(json.dumps(stand_in | {"added_tokens": []}))
    config = json.loads((folder / "config.json").read_text())
    tokenizer = load_tokenizer(folder, config, find_family(config))
    assert (tokenizer.is_chat, tokenizer.mask_token) == (is_chat, "<|mdm_mask|>")
    assert tokenizer.end_ids == ({126081, 126348} if is_chat else {126081})


@pytest.mark.parametrize("family", ["llada", "llada-moe", "illada", "a2d-qwen3"])
def test_lladas_sampler(family):
    model, expected = upstream(family)
    assert expected["generate"]
    for case in expected["generate"]:
        settings = {"length": case["gen_length"], "steps": case["steps"], "block": case["block_length"]}
        steps = list(
            acfg.stream(model, [case["prompt_ids"]], acfg.Static(case["cfg_scale"]), stop_at_eos=False, **settings)
        )
        assert steps[-1].result.ids == case["output_ids"]
        assert all(case["commit_step"][i] == number for number, step in enumerate(steps) for i in step.revealed)


def test_dreams_sampler():
    model, expected = upstream("dream")
    orders = {"maskgit_plus": "confidence", "topk_margin": "margin", "entropy": "entropy"}
    assert len(expected["diffusion_generate"]) == 12
    for case in expected["diffusion_generate"]:
        settings = {key: case[key] for key in ("steps", "top_k", "top_p")}
        settings |= {"length": case["max_new_tokens"], "order": orders[case["alg"]], "schedule": "dream"}
        steps = list(acfg.stream(model, [case["prompt_ids"]], None, stop_at_eos=False, **settings))
        assert steps[-1].result.ids == case["output_ids"]
        assert [len(step.revealed) for step in steps] == [count for count in case["tokens_per_step"] if count]


def test_fast_dllms_sampler():
    model, expected = upstream("llada")
    assert len(expected["fast_dllm"]) == 12
    for case in expected["fast_dllm"]:
        settings = {key: case[key] for key in ("steps", "cache", "threshold")}
        settings |= {"length": case["gen_length"], "block": case["block_length"], "stop_at_eos": False}
        (result,) = acfg.generate(model, [case["prompt_ids"]], None, **settings)
        assert result.ids == case["output_ids"]
        assert result.passes <= case["forward_passes"]


def test_every_real_config_is_covered():
    assert {folder.name for folder in asset("checkpoints/real-configs").iterdir()} == set(REAL)


@pytest.mark.parametrize("name", REAL)
def test_real_config_builds_with_its_weight_names(name):
    folder = asset(f"checkpoints/real-configs/{name}")
    config = json.loads((folder / "config.json").read_text())
    family = find_family(config)
    with torch.device("meta"):
        network = Network(family.describe(config))
    assert sum(parameter.numel() for parameter in network.parameters()) == REAL[name]
    names = [part for parts in stored_names(network, family).values() for part in parts]
    if (index := folder / "model.safetensors.index.json").exists():
        assert sorted(names) == sorted(json.loads(index.read_text())["weight_map"])


def test_experts_in_bfloat16_use_the_grouped_kernel_and_agree():
    torch.manual_seed(0)
    x, weights, ends = torch.randn(9, 16), torch.randn(4, 24, 16), torch.tensor([2, 2, 8, 9], dtype=torch.int32)
    one_by_one = torch.stack([weights[expert] @ row for row, expert in zip(x, [0, 0, *[2] * 6, 3], strict=True)])
    torch.testing.assert_close(
        grouped_product(x.bfloat16(), weights.bfloat16(), ends).float(), one_by_one, atol=0.1, rtol=0.02
    )
