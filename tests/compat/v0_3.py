"""The calls whose results 76126e2/ holds. Paths are relative to a folder that `copy_release` filled."""

import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import acfg

from . import support, v0_2

FOLDER = Path(__file__).with_name("76126e2")
PUZZLE = "Input: 15,44,79,50 Output:"

_PUZZLES = "--model builtin:puzzles --device cpu --tasks countdown_generated:3"
_SAMPLED = f"{_PUZZLES} --temperature 1 --order random"
# The flags of `acfg eval` for each run folder.
RUNS = {
    "samplers": (
        f"{_SAMPLED} --limit 3 --guidance none,adaptive --sampler default,remdm,smc,inputs/loops.py:sure_first"
        " --sampler-option sure=0.5,0.9"
    ),
    "tuned_sampler": (
        f"{_PUZZLES} --limit 7 --guidance none,adaptive --steps 5,10 --temperature 0,1 --tune-sampler --tune-first"
    ),
    "samples": f"{_SAMPLED} --limit 3 --steps 5 --n 4 --guidance none,static --metric inputs/loops.py:characters",
    "judged": (
        "--model model --device cpu --tasks inputs/prompts.txt --judge judge --length 6 --temperature 1"
        " --guidance none,shallow"
    ),
    "classes": "--config inputs/study.yaml",
    "fastest": (
        "--model sdar --device cpu --tasks inputs/prompts.txt,inputs/quiz.csv --limit 2 --length 6 --block 3"
        " --speed fast,fastest --threshold 0.9"
    ),
    "suffixes": "--model model --device cpu --tasks inputs/quiz.csv --suffix . --guidance none,inputs/mine.py:LastFour",
    "reward": (
        f"{_SAMPLED} --limit 2 --guidance none --sampler smc --sampler-option reward=inputs/loops.py:has_minus"
        " --sampler-option every=0,4"
    ),
}
# The flags of `acfg generate` for each answer file.
ANSWER_FILES = {
    "own": (
        "--input inputs/prompts.txt --model model --length 6 --guidance inputs/mine.py:Strided --option stride=3"
        " --sampler inputs/loops.py:sure_first --sampler-option sure=0.5"
    ),
    "fastest": "--input inputs/prompts.txt --model sdar --length 6 --speed fastest --threshold 0.9",
}

# The flags of `acfg generate` on PUZZLE, for what this release added.
GENERATED = {
    "shallow": "--guidance shallow --depth 0.6 --scale 2",
    "careful": "--speed careful",
    "fast": "--speed fast",
    "fastest": "--speed fastest",
    "remdm": "--sampler remdm --temperature 1 --order random",
    "remdm loop": "--sampler remdm --sampler-option variant=loop --sampler-option eta=0.2 --temperature 1",
    "smc": "--sampler smc --sampler-option particles=3 --sampler-option every=2 --temperature 2",
    "speculative": "--sampler speculative --sampler-option depth=3",
    "sure_first": "--sampler inputs/loops.py:sure_first --sampler-option sure=0.95",
    "best_fork": "--sampler inputs/loops.py:best_fork --temperature 1",
    **{
        name: f"--guidance inputs/mine.py:{name} --scale 3 --temperature 2 --steps 4"
        for name in ("FarAndUnsure", "LastFour", "Clipped", "SkipsLast", "MixOnly", "Strided")
    },
}

SERVER = "--model model --device cpu --port 0 --name tiny --sampler default,inputs/loops.py:sure_first"
SERVER += " --parse-special-tokens"
_CHAT = {"messages": v0_2.MESSAGES, "length": 4}
REQUESTS = {
    "shallow": ("/v1/completions", {"prompt": "Hi", "length": 4, "guidance": "shallow", "depth": 0.5}),
    "sampler": ("/v1/chat/completions", _CHAT | {"sampler": "sure_first", "sampler_options": {"sure": 0.1}}),
    "special tokens": ("/v1/completions", {"prompt": "<|im_start|>user\nHi", "length": 4}),
    "reasoning": ("/v1/chat/completions", _CHAT | {"separate_reasoning": True, "chat_template_kwargs": {"x": 1}}),
    "continued": (
        "/v1/chat/completions",
        _CHAT | {"messages": [*v0_2.MESSAGES, {"role": "assistant", "content": "I"}]},
    ),
}


def copy_release(target):
    """The release's files, and the checkpoints of the release before it."""
    support.copy_fixtures(FOLDER, target, support.PLACEHOLDER, str(target))
    for name in ("model", "sdar"):
        shutil.copytree(v0_2.FOLDER / name, target / name)


def generated(case):
    flags = f"--model builtin:puzzles --device cpu --json {GENERATED[case]}"
    return json.loads(support.command("generate", PUZZLE, *flags.split()))


def traced():
    model = acfg.load("builtin:puzzles", device="cpu")
    (result,) = acfg.generate(model, PUZZLE, sampler="inputs/loops.py:best_fork", temperature=1, length=4, trace=True)
    return json.loads(json.dumps(asdict(result.trace)))


def evaluated(out):
    """A run from Python, with rows in memory and settings for one task and for one guidance."""
    model = acfg.load("model", device="cpu")
    tasks = {"written": [{"prompt": "One letter:", "answer": "d"}, {"prompt": "Two:", "answer": ["u", "c"]}]}
    settings = {"per_guidance": {"none": {"steps": [2, 4]}}, "per_task": {"written": {"n": 2, "temperature": 1}}}
    return acfg.evaluate(model, tasks, [None, "static", acfg.Shallow(2.0)], out, length=4, **settings)


def surface(reference, parser, schema):
    """The signatures and members in the Python reference, each command's flags, and the server's fields."""
    names = {}
    for name, entry in re.findall(r"(?ms)^### `acfg\.([\w.]+)`$(.*?)(?=^#|\Z)", reference):
        call = re.match(r"\s*`\w+\((.*)\)(?: -> .*)?`\n", entry)
        members = dict(re.findall(r"(?m)^- `(\w+)(?:\((.*?)\) ->)?", entry))
        names[name] = {"parameters": call and call[1], "members": members}
    flags = {
        name: {" ".join(each.opts + each.secondary_opts): each.default for each in command.params}
        for name, command in parser.commands.items()
    }
    flags = {name: {key: value for key, value in own.items() if key.startswith("-")} for name, own in flags.items()}
    bodies = ("ChatBody", "CompletionBody", "ScoreBody")
    fields = sorted({field for body in bodies for field in schema["components"]["schemas"][body]["properties"]})
    return {"names": names, "flags": flags, "routes": sorted(schema["paths"]), "fields": fields}
