"""The block diffusion families against the values that their own code gives."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

import acfg
from acfg.models.checkpoint.families import resolve_family
from acfg.models.checkpoint.weights import stored_names
from acfg.models.network.transformer import Network
from acfg.sampling.prompts import make_layout
from acfg.sampling.scheduler import Scheduler
from acfg.sampling.sequence import Denoising
from acfg.scoring.pairs import encode_pair
from acfg.scoring.scorer import Scorer
from acfg.settings import Settings
from tests.models.test_conformance import check_tokenizer
from tests.support import asset

# Maps each folder of expected values to the checkpoint's folder and variant.
FAMILIES = {"llada2": ("llada2", "llada2.0"), "sdar": ("sdar", None), "a2d-qwen3-bd3lm": ("a2d-qwen3", "bd3lm")}
REAL = {
    "LLaDA2.0-mini": ("LLaDA2.0", 32, 16_255_643_392),
    "LLaDA2.1-mini": ("LLaDA2.1", 32, 16_255_643_392),
    "LLaDA2.0-flash-dFactory": ("LLaDA2.0", 32, 102_889_705_216),
    "SDAR-1.7B-Chat": ("SDAR", 4, 2_031_739_904),
    "SDAR-4B-Chat": ("SDAR", 4, 4_411_424_256),
    "SDAR-8B-Chat": ("SDAR", 4, 8_190_735_360),
}
RENAMED = {"gen_length": "length", "block_length": "block", "editing_threshold": "edit_threshold"}
RENAMED |= {"max_post_steps": "post_steps", "num_to_transfer": "min_reveal"}
RENAMED |= {name: name for name in ("steps", "steps_per_block", "threshold")}


@cache
def upstream(family):
    folder, variant = FAMILIES[family]
    expected = json.loads(asset(f"checkpoints/{family}/expected.json").read_text())
    return acfg.load(asset(f"checkpoints/{folder}"), device="cpu", family=variant), expected


def cases_of(family):
    expected = upstream(family)[1]
    for case in expected["generate"] + expected.get("generate_editing", []):
        settings = {ours: case[theirs] for theirs, ours in RENAMED.items() if theirs in case}
        if case.get("strategy") == "static":
            settings["threshold"] = 1
        if case.get("strategy") == "sequential":
            settings["order"] = "sequential"
        yield case, acfg.Static(case.get("cfg_scale", 0)), settings


@pytest.mark.parametrize("family", FAMILIES)
def test_logits(family):
    model, expected = upstream(family)
    tensors = load_file(asset(f"checkpoints/{family}/expected.safetensors"))
    for i, block in enumerate(expected["logits_block_lengths"]):
        logits = model.logits(tensors[f"input_ids.{i}"], block=block)
        torch.testing.assert_close(logits, tensors[f"logits.{i}"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["llada2", "sdar"])
def test_tokenizer(family):
    model, expected = upstream(family)
    check_tokenizer(model.tokenizer, expected["tokenizer"])
    special = expected["special_ids"]
    assert (model.mask_id, model.tokenizer.prefix, model.tokenizer.is_chat) == (special["mask"], [], True)
    assert model.tokenizer.end_ids == {special["eos"], special["end_of_turn"]}


@pytest.mark.parametrize("exact_cache", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_samplers_alone(family, exact_cache):
    model, cases = upstream(family)[0], list(cases_of(family))
    assert len(cases) == {"llada2": 18, "sdar": 10, "a2d-qwen3-bd3lm": 9}[family]
    for case, guidance, settings in cases:
        settings |= {"exact_cache": exact_cache}
        steps = list(acfg.stream(model, [case["prompt_ids"]], guidance, stop_at_eos=False, **settings))
        known = min(len(case["canvas_ids"]), case["gen_length"])  # upstream may have stopped early
        assert steps[-1].result.ids[:known] == case["canvas_ids"][:known]
        first_written = [min(n for n, step in enumerate(steps) if i in step.revealed) for i in range(known)]
        assert first_written == case["commit_step"][:known]
        if "edits" in case and known == case["gen_length"]:
            assert len(steps) == case["forward_passes"]

        (result,) = acfg.generate(model, [case["prompt_ids"]], guidance, chat=False, **settings)
        output = case["output_ids"]
        assert result.ids == output[: next((i for i, t in enumerate(output) if t in model.tokenizer.end_ids), None)]


@pytest.mark.parametrize("exact_cache", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_samplers_in_one_batch(family, exact_cache):
    model, cases, work = upstream(family)[0], list(cases_of(family)) * 2, []  # the second of each shares its prompt
    for case, guidance, options in cases:
        settings = Settings(stop_at_eos=False, exact_cache=exact_cache, **options)
        work.append((case, Denoising(model, make_layout(model, case["prompt_ids"], settings), guidance, settings)))
    results = [(case, each.result.ids) for case, each in Scheduler(model, len(cases) - 3).run(work) if each.result]
    assert len(results) == len(cases)
    for case, ids in results:
        assert ids[: len(case["canvas_ids"])] == case["canvas_ids"][: len(ids)]


@pytest.mark.parametrize("exact_cache", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_block_scores(family, exact_cache):
    """Each case is one masking of each block. With this many samples, the scorer covers all maskings."""
    model, expected = upstream(family)
    assert expected["block_scores"]
    for block in {case["block_length"] for case in expected["block_scores"]}:
        cases = [case for case in expected["block_scores"] if case["block_length"] == block]
        scorer = Scorer(model, [None], samples=2**block, block=block, exact_cache=exact_cache)
        work = [(case, encode_pair(model, case["prompt_ids"], case["answer_ids"])) for case in cases]
        all_scores = [scores for finished in scorer.score_batches(work) for scores in finished]
        assert len(all_scores) == len(cases)
        for scores in all_scores:
            by_block = {}
            for i in sorted(scores.tag["masked"]):
                by_block.setdefault((len(scores.tag["prompt_ids"]) + i) // block, []).append(i)
            value = sum(scores.log_probs[tuple(hidden)][0] for hidden in by_block.values())
            assert value == pytest.approx(scores.tag["value"], abs=1e-3)


def test_every_real_config_is_covered():
    assert {folder.name for folder in asset("checkpoints/block-configs").iterdir()} == {*REAL, "Fast_dLLM_v2_7B"}
    with pytest.raises(ValueError, match="it is Fast-dLLM v2"):
        acfg.load(asset("checkpoints/block-configs/Fast_dLLM_v2_7B"))


@pytest.mark.parametrize("name", REAL)
def test_real_config_builds_with_its_weight_names(name):
    folder = asset(f"checkpoints/block-configs/{name}")
    config = json.loads((folder / "config.json").read_text())
    family = resolve_family(name, config, None)
    with torch.device("meta"):
        network = Network(family.describe(config))
    assert (family.name, family.blockwise.size, sum(p.numel() for p in network.parameters())) == REAL[name]
    names = [part for parts in stored_names(network, family).values() for part in parts]
    if (index := folder / "model.safetensors.index.json").exists():
        assert sorted(names) == sorted(json.loads(index.read_text())["weight_map"])
    if name.endswith("mini"):
        assert len(names) == 14_813
