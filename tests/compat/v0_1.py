"""The calls whose results b8936ee/ holds. Paths are relative to a copy of that folder."""

from pathlib import Path

import acfg

from . import support

FOLDER = Path(__file__).with_name("b8936ee")
PROMPT = "The sky is"
HARNESS = "--data-dir inputs/data --include-path inputs/tasks"

# The flags of `acfg eval` for each run folder. Only `sampled` has likelihoods that were not enumerated.
RUNS = {
    "own": "--tasks inputs/quiz.csv,inputs/written.jsonl --guidance none,static,adaptive,random --length 6",
    "options": (
        "--tasks inputs/quiz.csv,inputs/written.jsonl,sudoku_generated:10 --chat --shots 1 --limit 2 --seed 3"
        " --samples 64 --instruction sudoku=Solve. --guidance adaptive --scale 1,2.5 --rho 0.4 --scope answer"
        " --measure entropy --interval 0.1,0.9 --final-scale 0.25 --length 8 --steps 4 --block 4 --temperature 0.8"
        " --top-k 20 --top-p 0.9 --order margin --stop q --stop zz --defer-eos --cache prefix --refresh 3"
        " --refresh-first 2"
    ),
    "dream": "--tasks countdown_generated --preset dream --shots 1 --limit 2 --threshold 0.3",
    "harness": f"--tasks piqa,last_word,short_pages,echo {HARNESS} --guidance none,adaptive",
    "sampled": f"--tasks inputs/quiz.csv,long_pages {HARNESS} --guidance none,adaptive --samples 4 --limit 2",
}
RUNS = {name: f"--model model --device cpu {flags}" for name, flags in RUNS.items()}
EARLIER_OWN_RUN = "--model model --device cpu --tasks inputs/quiz.csv --guidance static --scale 2 --limit 2"

TRACED = ["generate", "Hi é", "--model", "model", "--device", "cpu", "--no-chat", "--length", "4", "--scale", "2"]

# Settings that the library, the command and the server all take. Each case adds to COMMON_SETTINGS.
COMMON_SETTINGS = {"length": 16, "seed": 0}
SETTINGS = {
    "defaults": {},
    "length": {"length": 5},
    "steps": {"steps": 3},
    "block": {"block": 4},
    "temperature": {"temperature": 2.0},
    "seed": {"temperature": 2.0, "seed": 1},
    "top_k": {"temperature": 2.0, "top_k": 2},
    "top_p": {"temperature": 2.0, "top_p": 0.5},
    "n": {"temperature": 2.0, "n": 2},
    "order margin": {"order": "margin"},
    "order entropy": {"order": "entropy"},
    "order random": {"order": "random"},
    "schedule": {"steps": 3, "schedule": "dream"},
    "stop": {"stop": ["pd", "z"]},
    "stop_at_eos": {"scale": 3.0, "stop_at_eos": False},  # at this scale the answer has an end token
    "defer_eos": {"scale": 3.0, "defer_eos": True},
    "cache weak": {"block": 4, "cache": "weak"},
    "cache prefix": {"block": 4, "cache": "prefix"},
    "cache dual": {"block": 4, "cache": "dual"},
    "refresh": {"block": 4, "cache": "dual", "refresh": 3},
    "refresh_first": {"block": 4, "cache": "dual", "refresh_first": 2},
    "threshold": {"threshold": 0.3},
    "guidance none": {"guidance": "none"},
    "guidance static": {"guidance": "static"},
    "guidance random": {"guidance": "random"},
    "scale": {"scale": 3.0},
    "rho": {"rho": 0.2},
    "scope answer": {"scope": "answer"},
    "scope prompt": {"scope": "prompt"},
    "measure token": {"measure": "token"},
    "measure entropy": {"scale": 3.0, "measure": "entropy"},
    "measure margin": {"scale": 3.0, "measure": "margin"},
    "interval": {"interval": [0.25, 0.5]},
    "final_scale": {"final_scale": 4.0},
}
GUIDANCE_OPTIONS = ("scale", "rho", "scope", "measure", "interval", "final_scale")

CHOICES = [" up", " red"]  # short enough to be enumerated


def copy_release(target):
    support.copy_fixtures(FOLDER, target, support.PLACEHOLDER, str(target))


def generated(model, case):
    settings = COMMON_SETTINGS | SETTINGS[case]
    kinds = {"static": acfg.Static, "adaptive": acfg.Adaptive, "random": acfg.RandomRemask}
    kind = kinds.get(settings.pop("guidance", "adaptive"))
    options = {name: settings.pop(name) for name in GUIDANCE_OPTIONS if name in settings}
    results = acfg.generate(model, PROMPT, kind and kind(**options), chat=False, **settings)
    return [{name: getattr(each, name) for name in ("text", "ids", "finish_reason", "passes")} for each in results]


def scored(model, **options):
    results = acfg.loglikelihood(model, [(PROMPT, choice) for choice in CHOICES], **options)
    return [{name: getattr(each, name) for name in ("value", "stderr", "tokens", "passes")} for each in results]
