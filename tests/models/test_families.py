"""Each family's network and tokenizer against transformers', on checkpoints that the tests write."""

import json
import shutil

import pytest
import torch
from transformers import PreTrainedTokenizerFast, Qwen2Tokenizer

import acfg
from reference.blocks import blockwise
from reference.families import BLOCK_LAYOUTS, LAYOUTS, TEXTS
from tests.support import edit_json, random_ids

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXTS[0]}]


def transformers_tokenizer(folder):
    if (folder / "tokenizer.json").exists():
        return PreTrainedTokenizerFast.from_pretrained(folder)
    vocabulary, added = (json.loads((folder / name).read_text()) for name in ("vocab.json", "added_tokens.json"))
    merges = [tuple(line.split()) for line in (folder / "merges.txt").read_text("utf-8").splitlines()[1:]]
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    return Qwen2Tokenizer(vocabulary | added, merges, extra_special_tokens=list(added), **settings)


@pytest.mark.parametrize("family", LAYOUTS)
def test_logits_match_transformers_with_full_attention(small, family):
    model, network = small(family).model, small(family).network
    for ids in map(random_ids, (1, 2, 40)):
        torch.testing.assert_close(model.logits(ids), network(ids), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", BLOCK_LAYOUTS)
def test_logits_match_transformers_with_block_attention(small, family):
    model, network = small(family).model, small(family).network
    for length, block in [(1, None), (41, None), (41, 1), (300, 7)]:
        ids = torch.tensor(random_ids(length))
        expected = blockwise(network, block or (4 if family == "sdar" else 32))(ids)
        torch.testing.assert_close(model.logits(ids, block), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "asked", "family", "said"),
    [
        ("LLaDA2.1-mini", None, "LLaDA2.1", "as llada2.1"),
        ("LLaDA2.1/tuned-from-llada2_0", None, "LLaDA2.0", "as llada2.0"),
        ("mine", None, "LLaDA2.0", "as llada2.0: --family overrides"),
        ("LLaDA2.0-mini", "LLaDA2.1", "LLaDA2.1", ""),
    ],
)
def test_the_variant_is_guessed_from_the_name_unless_given(small, name, asked, family, said, tmp_path, caplog):
    folder = shutil.copytree(small("llada2.0").folder, tmp_path / name)
    caplog.clear()
    assert acfg.load(folder, device="cpu", family=asked).family == family
    assert said in caplog.text and bool(said) == bool(caplog.text)


@pytest.mark.parametrize("name", ["ckpt-500", "bd3lm-from-mdlm"])
def test_a2d_needs_a_family_if_its_name_does_not_tell(small, tmp_path, name):
    folder = shutil.copytree(small("a2d-qwen3").folder, tmp_path / name)
    with pytest.raises(ValueError, match="pass --family mdlm or --family bd3lm"):
        acfg.load(folder)


def test_a2d_is_block_causal_only_as_bd3lm(small):
    folder = small("a2d-qwen3").folder
    assert (acfg.load(folder).block, acfg.load(folder, family="bd3lm").block) == (None, 32)
    with pytest.raises(ValueError, match="mdlm"):
        acfg.load(folder, family="llada2.1")
    with pytest.raises(ValueError, match="only to LLaDA2 and A2D"):
        acfg.load(small("llada").folder, family="bd3lm")


def test_sdars_block_length_is_in_its_name_or_its_config(small, tmp_path):
    assert acfg.load(shutil.copytree(small("sdar").folder, tmp_path / "SDAR-8B-Chat-b16")).block == 16
    edit_json(shutil.copytree(small("sdar").folder, tmp_path / "TraDo") / "config.json", block_size=8)
    assert acfg.load(tmp_path / "TraDo").block == 8


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"model_type": "Fast_dLLM_Qwen"}, "Fast-dLLM v2"),
        ({"model_type": "llada2_moe", "expert_capacity": 8}, "LLaDA2.2"),
        ({"model_type": "sdar_moe"}, "sdar_moe"),
    ],
)
def test_block_families_that_cannot_run_are_refused_by_name(config, name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    for trust in (False, True):
        with pytest.raises(ValueError, match=f"does not run .*{name}.*, which"):
            acfg.load(tmp_path, trust_remote_code=trust)


@pytest.mark.parametrize("family", LAYOUTS)
def test_texts_and_chats_get_transformers_ids(small, family):
    ours, theirs = small(family).model.tokenizer, transformers_tokenizer(small(family).folder)
    assert len(ours) == len(theirs) and ours.is_chat
    for text in TEXTS:
        ids = theirs.encode(text, add_special_tokens=False)
        assert (ours.encode(text), ours.decode(ids)) == (ids, theirs.decode(ids))
    options = {"enable_thinking": family != "a2d-qwen3", "add_generation_prompt": True, "return_dict": False}
    assert ours.encode_chat(CHAT) == theirs.apply_chat_template(CHAT, **options)


@pytest.mark.parametrize("family", LAYOUTS)
def test_the_special_tokens_are_found(small, family):
    ours, id_of = small(family).model.tokenizer, transformers_tokenizer(small(family).folder).convert_tokens_to_ids
    assert ours.mask_id == id_of(LAYOUTS[family].mask_token)
    assert ours.end_ids == {id_of("<|endoftext|>"), id_of("<|im_end|>")}
    framing = ([id_of("<|beginoftext|>")], [id_of("<|endoftext|>")]) if family == "dream" else ([], [])
    assert (ours.prefix, ours.scoring_suffix) == framing


def test_a_model_without_its_templates_tokens_is_a_base_model(small, tmp_path):
    folder = shutil.copytree(small("llada").folder, tmp_path / "Instruct")
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace("<|im_", "<|reserved_"))
    tokenizer = acfg.load(folder, device="cpu").tokenizer
    assert not tokenizer.is_chat
    assert tokenizer.decode(tokenizer.end_ids, skip_special=False) == "<|endoftext|>"


@pytest.mark.parametrize(
    ("family", "option"),
    [
        ("dream", {"rope_scaling": {"type": "yarn", "factor": 4}}),
        ("dream", {"use_sliding_window": True}),
        ("illada", {"layer_norm_eps": 1e-5}),
        ("illada", {"attention_bias": True}),
        ("llada-moe", {"moe_layer_freq": [0, 1]}),
        ("llada-moe", {"shared_expert_intermediate_size": 8}),
        ("llada-moe", {"partial_rotary_factor": 0.5}),
        ("a2d-qwen3", {"hidden_act": "gelu"}),
        ("a2d-qwen3", {"is_causal": True}),
    ],
)
def test_an_unimplemented_option_is_refused_by_name(small, family, option, tmp_path):
    shutil.copyfile(small(family).folder / "config.json", tmp_path / "config.json")
    edit_json(tmp_path / "config.json", **option)
    with pytest.raises(ValueError, match=f"sets {next(iter(option))}="):
        acfg.load(tmp_path, family="mdlm" if "a2d" in family else None)
