"""MDLM, on a tiny random checkpoint in the layout of kuleshov-group/mdlm-owt."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import acfg
from tests.support import GUIDANCES, edit_json

WIDTH, CONDITION, LAYERS, MASK = 16, 9, 2, 257
IDS = [256, 40, MASK, 72, MASK, MASK, 9, 200, 41]
# The logits of tokens 0, 100 and 256 at each position of IDS. They are from `models/dit.py` of
# github.com/kuleshov-group/mdlm at c112c526, run on these weights in float32, with torch's attention for flash-attn's.
AUTHORS = [
    [1.1081, 2.5462, -0.8955],
    [1.6997, 2.4115, -1.1295],
    [0.8679, 2.8553, 0.0983],
    [1.9375, 2.7743, -0.6713],
    [1.3911, 2.6703, -1.2126],
    [1.1069, 2.6845, -0.7916],
    [1.0633, 2.6187, -0.8423],
    [0.8348, 2.7863, -0.2725],
    [0.7529, 2.7298, -0.1555],
]


def random_weights():
    linears = {"sigma_map.mlp.0": (CONDITION, 256), "sigma_map.mlp.2": (CONDITION, CONDITION)}
    linears |= {"output_layer.linear": (MASK + 1, WIDTH), "output_layer.adaLN_modulation": (2 * WIDTH, CONDITION)}
    shapes = {"vocab_embed.embedding": (MASK + 1, WIDTH), "output_layer.norm_final.weight": (WIDTH,)}
    for block in (f"blocks.{i}" for i in range(LAYERS)):
        linears |= {f"{block}.mlp.0": (4 * WIDTH, WIDTH), f"{block}.mlp.2": (WIDTH, 4 * WIDTH)}
        linears[f"{block}.adaLN_modulation"] = 6 * WIDTH, CONDITION
        shapes |= {f"{block}.attn_qkv.weight": (3 * WIDTH, WIDTH), f"{block}.attn_out.weight": (WIDTH, WIDTH)}
        shapes |= {f"{block}.norm1.weight": (WIDTH,), f"{block}.norm2.weight": (WIDTH,)}
    for name, shape in linears.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = torch.Generator().manual_seed(0)
    weights = {name: (torch.rand(shape, generator=rng) - 0.5) + ("norm" in name) for name, shape in shapes.items()}
    weights["rotary_emb.inv_freq"] = 1e4 ** -(torch.arange(4) / 4)
    return {f"backbone.{name}": weight for name, weight in weights.items()}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A checkpoint without a tokenizer, like the real one, and a small GPT-2-style tokenizer."""
    folder, other = tmp_path_factory.mktemp("weights"), tmp_path_factory.mktemp("tokenizer")
    sizes = {"hidden_dim": WIDTH, "cond_dim": CONDITION, "n_blocks": LAYERS, "n_heads": 2, "vocab_size": MASK + 1}
    config = {"model_type": "mdlm", "model_length": 64, "time_conditioning": False} | sizes
    (folder / "config.json").write_text(json.dumps(config))
    save_file(random_weights(), folder / "model.safetensors")
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save(str(other / "tokenizer.json"))
    return folder, other


@pytest.fixture(scope="module")
def model(folders):
    return acfg.load(folders[0], device="cpu", tokenizer=folders[1])


def test_logits_match_the_authors_code(model):
    logits = model.logits(IDS)
    torch.testing.assert_close(logits[:, [0, 100, 256]], torch.tensor(AUTHORS), atol=2e-4, rtol=0)
    assert (model.mask_id, model.max_length) == (MASK, 64) and not logits.softmax(-1)[:, MASK].any()


@pytest.mark.parametrize("guidance", [*GUIDANCES, acfg.Shallow()], ids=str)
def test_it_generates_from_an_empty_prompt(model, guidance):
    options = {"length": 6, "temperature": 4, "n": 2, "stop_at_eos": False, "trace": True}
    one, other = acfg.generate(model, "", guidance, **options)
    assert one.ids != other.ids and one.trace.ids == [256, *[MASK] * 6]
    assert [one, other] == acfg.generate(model, "", guidance, cache="near", refresh=1, **options)


def test_it_takes_gpt2s_tokenizer_unless_it_has_one(folders, monkeypatch, cli):
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or folders[1])
    assert cli("generate", "", "--model", folders[0], "--length", 2)[0] == 0 and asked == ["openai-community/gpt2"]


def test_what_cannot_be_folded_is_refused(folders, tmp_path):
    folder = shutil.copytree(folders[0], tmp_path / "copy")
    with pytest.raises(ValueError, match="adapter"):
        acfg.load(folder, tokenizer=folders[1], adapter=tmp_path)
    weights = load_file(folder / "model.safetensors")
    save_file({name.removeprefix("backbone."): each for name, each in weights.items()}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"lack backbone\.sigma_map.* they include blocks\.0"):
        acfg.load(folder, tokenizer=folders[1])
    edit_json(folder / "config.json", time_conditioning=True)
    with pytest.raises(ValueError, match="time_conditioning"):
        acfg.load(folder, tokenizer=folders[1])
