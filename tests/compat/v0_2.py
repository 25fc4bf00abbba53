"""The calls whose results 14ec6ac/ holds. Paths are relative to a folder that `copy_release` filled."""

import json
import shutil
from dataclasses import asdict
from itertools import product
from pathlib import Path

import acfg

from . import support

FOLDER = Path(__file__).with_name("14ec6ac")
PROMPT = "The sky is blue and"
CHOICES = [" up", " red"]  # short enough to be enumerated

GRID = "--guidance none,static,adaptive,random --scale 4,0.5 --metric acc"
# The flags of `acfg eval` for each run folder.
RUNS = {
    "tuned": f"--model model --device cpu --tasks inputs/quiz.csv {GRID} --tune-first",
    "config": "--config inputs/study.yaml",
    "seeds": "--model model --device cpu --tasks inputs/quiz.csv --limit 2 --samples 4 --seeds 1,2",
    "blocks": "--model sdar --device cpu --tasks inputs/quiz.csv,inputs/written.jsonl --limit 2 --length 6",
}
# The same for those whose answers are, in part, from before that correction.
_WRITTEN = "--model model --device cpu --tasks inputs/written.jsonl --limit 2 --length 6 --guidance none,adaptive"
RUNS |= {"near": f"{_WRITTEN} --cache dual,near", "speeds": f"{_WRITTEN} --speed exact,careful,fast"}
# The flags of `acfg generate` for each answer file.
ANSWER_FILES = {
    "plain": "--model model --length 6",
    "sampled": "--model model --length 6 -n 2 --temperature 2 --seed 5 --guidance short --keep 3 --weak-every 2",
    "blocks": "--model sdar --length 6 --edit-threshold 0.1 --post-steps 2 --guidance negative --negative-prompt Never",
}
ANSWER_FILES = {name: f"--input inputs/prompts.csv {flags}" for name, flags in ANSWER_FILES.items()}

# Each case below adds to COMMON, and runs once with each of DRAWS.
COMMON = {"length": 12, "scale": 2.0, "seed": 0}
DRAWS = {"greedy": {}, "sampled": {"temperature": 1.5, "seed": 3}}
# For `model`, which has Dream's layout.
SETTINGS = {
    "defaults": {},
    "weak_every": {"weak_every": 3},
    "weak_every in blocks": {"weak_every": 3, "block": 4},
    "weak_every in an interval": {"weak_every": 2, "interval": [0.25, 0.75], "final_scale": 4.0},
    "weak_every with a cache": {"weak_every": 2, "block": 4, "cache": "dual"},
    "weak_lag": {"weak_lag": True},
    "weak_lag with a cache": {"weak_lag": True, "block": 4, "cache": "prefix"},
    "weak_lag and weak_every": {"weak_lag": True, "weak_every": 2},
    "factor": {"factor": 1.8},
    "factor in blocks": {"factor": 2.0, "block": 4},
    "entropy_bound": {"entropy_bound": 3.0},
    "entropy_bound by entropy": {"entropy_bound": 3.0, "order": "entropy"},
    "sequential": {"order": "sequential"},
    "sequential in few steps": {"order": "sequential", "steps": 5},
    "short": {"guidance": "short"},
    "short keep": {"guidance": "short", "keep": 1},
    "short with a cache": {"guidance": "short", "block": 4, "cache": "dual"},
    "negative": {"guidance": "negative", "negative_prompt": "Never, ever"},
    "negative with a cache": {"guidance": "negative", "negative_prompt": "Never, ever", "block": 4, "cache": "weak"},
    "model": {"guidance": "model", "weak_model": "weak"},
    "model with a cache": {"guidance": "model", "weak_model": "weak", "block": 4, "cache": "dual"},
    "plausibility": {"plausibility": 0.3},
    "plausibility of static": {"guidance": "static", "plausibility": 0.3},
    "suffix": {"suffix": " today."},
    "suffix with a cache": {"suffix": " today.", "block": 4, "cache": "dual"},
    "speed exact": {"speed": "exact"},
}
# For the block diffusion checkpoints.
BLOCK_MODELS = {
    "sdar": {"name_or_folder": "sdar"},
    "bd3lm": {"name_or_folder": "a2d", "family": "bd3lm"},
    "llada2.0": {"name_or_folder": "llada2", "family": "llada2.0"},
    "llada2.1": {"name_or_folder": "llada2", "family": "llada2.1"},
}
OF_EVERY_FAMILY = {
    "defaults": {},
    "block": {"block": 5},
    "steps": {"block": 5, "steps": 5},
    "threshold": {"block": 5, "threshold": 0.3, "top_k": 8},
    "editing": {"block": 5, "threshold": 0.3, "edit_threshold": 0.1, "post_steps": 2},
}
OF_SDAR = {
    "steps_per_block": {"steps_per_block": 2},
    "post_steps": {"edit_threshold": 0.0, "post_steps": 1},
    "min_reveal": {"edit_threshold": 0.1, "post_steps": 2, "min_reveal": 2},
    "editing with weak_every": {"edit_threshold": 0.1, "post_steps": 2, "weak_every": 2},
    "no exact_cache": {"exact_cache": False},
    "cache weak": {"cache": "weak"},
    "factor": {"factor": 2.5},
    "entropy_bound": {"entropy_bound": 4.0},
    "sequential": {"order": "sequential"},
    "none": {"guidance": "none", "scale": None},
    "static": {"guidance": "static"},
    "random": {"guidance": "random"},
    "short": {"guidance": "short", "keep": 3},
    "negative": {"guidance": "negative", "negative_prompt": "Never, ever"},
}
# These are apart because they have been corrected since, as the changelog says.
NEAR = {
    "near": {"block": 4, "cache": "near"},
    "lookback": {"block": 4, "cache": "near", "lookback": 1},
    "lookback_every": {"block": 4, "cache": "near", "lookback_every": 3},
    "near with refresh": {"block": 4, "cache": "near", "lookback": 1, "refresh": 2},
    "near with weak_lag": {"block": 4, "cache": "near", "weak_lag": True},
    **{speed: {"speed": speed, "length": 36} for speed in ("careful", "fast", "fastest")},
}
BLOCK_SPEEDS = {speed: {"speed": speed} for speed in ("careful", "fast", "fastest")}


def _cases(model, table):
    cases = {}
    for (name, settings), (draw, drawing) in product(table.items(), DRAWS.items()):
        given = {key: value for key, value in (COMMON | drawing | settings).items() if value is not None}
        cases[f"{model}, {name}, {draw}"] = model, given
    return cases


# By a case's name, its model and its settings.
CASES = _cases("model", SETTINGS) | _cases("sdar", OF_SDAR)
for _family in BLOCK_MODELS:
    CASES |= _cases(_family, OF_EVERY_FAMILY)
NEAR_CASES = _cases("model", NEAR) | _cases("sdar", BLOCK_SPEEDS)

# The command and the server run these, which between them use every new setting.
_EACH_ONCE = ("weak_every", "weak_lag", "factor", "entropy_bound", "sequential", "short keep", "negative", "model")
SERVED = [f"model, {name}, sampled" for name in (*_EACH_ONCE, "plausibility", "suffix", "speed exact")]
COMMANDED = [*SERVED, "bd3lm, defaults, sampled"]
COMMANDED += [f"sdar, {name}, sampled" for name in ("steps_per_block", "min_reveal", "no exact_cache")]
BATCHED = [f"model, {name}, sampled" for name in ("weak_lag and weak_every", "factor", "negative with a cache")]
BATCHED += ["sdar, min_reveal, sampled", "bd3lm, threshold, sampled"]

TRACED = ["model, negative, sampled", "model, weak_every, greedy", "sdar, block, greedy", "sdar, post_steps, sampled"]
LIKELIHOODS = {
    "sampled": ("model", {"samples": 4, "seed": 1}),
    "suffix": ("model", {"suffix": "."}),
    "short": ("model", {"guidance": "short", "keep": 2}),
    "negative": ("model", {"guidance": "negative", "negative_prompt": "Never, ever"}),
    "model": ("model", {"guidance": "model", "weak_model": "weak"}),
    "sdar": ("sdar", {}),
    "sdar block": ("sdar", {"block": 3}),
    "llada2": ("llada2.0", {}),
}

SERVER = "--model model --device cpu --port 0 --name tiny --weak-model weak --ignore-tools --no-log-requests"
SERVER += " --guidance adaptive,inputs/mine.py:EveryNth --drain-seconds 1"
MESSAGES = [{"role": "user", "content": PROMPT}]
REQUESTS = {
    "completion logprobs": ("/v1/completions", {"prompt": PROMPT, "max_tokens": 3, "logprobs": 2}),
    "chat logprobs": ("/v1/chat/completions", {"messages": MESSAGES, "length": 3, "logprobs": True, "top_logprobs": 2}),
    "negative messages": (
        "/v1/chat/completions",
        {"messages": MESSAGES, "length": 6, "scale": 3, "guidance": "negative"}
        | {"negative_prompt": [{"role": "user", "content": "Never"}]},
    ),
    "own class": ("/v1/completions", {"prompt": PROMPT, "length": 6, "guidance": "EveryNth", "options": {"stride": 3}}),
}

GUIDANCES = {
    "static": acfg.Static,
    "adaptive": acfg.Adaptive,
    "random": acfg.RandomRemask,
    "short": acfg.ShortContext,
    "negative": acfg.NegativePrompt,
    "model": acfg.WeakModel,
}


def copy_release(target):
    """The release's files, and a checkpoint in A2D's layout, which is the same network as SDAR's."""
    support.copy_fixtures(FOLDER, target, support.PLACEHOLDER, str(target))
    config = shutil.copytree(target / "sdar", target / "a2d") / "config.json"
    config.write_text(json.dumps(support.read_json(config) | {"model_type": "a2d-qwen3"}))


def load_models(folder):
    arguments = {name: {"name_or_folder": name} for name in ("model", "weak")} | BLOCK_MODELS
    return {
        name: acfg.load(**each | {"name_or_folder": folder / each["name_or_folder"]}, device="cpu")
        for name, each in arguments.items()
    }


def guidance_and_rest(models, settings):
    """From settings as the command and the server name them."""
    rest = dict(settings)
    kind = GUIDANCES.get(rest.pop("guidance", "adaptive"))
    first = [rest.pop("negative_prompt")] if "negative_prompt" in rest else []
    first += [models[rest.pop("weak_model")]] if "weak_model" in rest else []
    names = ("scale", "keep", "plausibility", "interval", "final_scale")
    options = {name: rest.pop(name) for name in names if name in rest}
    return kind and kind(*first, **options), rest


def steps_of(models, case, **changes):
    name, settings = (CASES | NEAR_CASES)[case]
    guidance, settings = guidance_and_rest(models, settings)
    return list(acfg.stream(models[name], PROMPT, guidance, chat=False, **settings | changes))


def summary(result):
    return {name: getattr(result, name) for name in ("text", "ids", "finish_reason", "passes")}


def streamed(models, case):
    return _outcome(steps_of(models, case))


def _outcome(steps):
    """The answer, and the positions that each step filled or edited."""
    return summary(steps[-1].result) | {"revealed": [step.revealed for step in steps]}


def streamed_with_confidences(models, case, **more):
    """`lookback` seldom changes a token of so small a model, but it always changes their confidences."""
    steps = steps_of(models, case, trace=True, **more)
    choices = [choice for step in steps[-1].result.trace.steps for choice in step.choices if choice.revealed]
    return _outcome(steps) | {"confidences": [round(choice.confidence, 6) for choice in choices]}


def traced(models, case):
    steps = steps_of(models, case, trace=True, length=4)
    trace = {name: value for name, value in asdict(steps[-1].result.trace).items() if name != "model"}
    shown = [{"ids": step.ids, "text": step.text} for step in steps]
    return json.loads(json.dumps({"steps": shown, "trace": trace}), parse_float=lambda text: round(float(text), 6))


def scored(models, case):
    name, settings = LIKELIHOODS[case]
    guidance, settings = guidance_and_rest(models, settings)
    results = acfg.loglikelihood(models[name], [(PROMPT, choice) for choice in CHOICES], guidance, **settings)
    return [{name: getattr(each, name) for name in ("value", "stderr", "tokens", "passes")} for each in results]


def measured_speeds():
    flags = ["--model", "model", "--device", "cpu", "--length", 4, "--rounds", 1, "--json"]
    return support.json_lines(support.command("speed", PROMPT, *flags))
