"""Wrote 14ec6ac/ from its inputs/, as `python -m tests.compat.v0_2.record` with that commit's src/ on PYTHONPATH.

Fixtures are never rewritten: they stand for the files that users have.
"""

import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

from safetensors.torch import load_file, save_file

from reference.families import write_family

from ..client import serving
from ..support import PLACEHOLDER, command, copy_fixtures, read_json
from . import calls

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
SMALLER = {"hidden_size": 8, "head_dim": 4, "num_hidden_layers": 1}
EXPERTS = {"moe_intermediate_size": 4}


def write_models():
    """Random weights, stored in half precision to keep the files small."""
    write_family(Path("model"), "dream", std=0.5, **SIZES)
    write_family(Path("weak"), "dream", std=0.5, **SIZES | SMALLER)
    write_family(Path("sdar"), "sdar", std=0.5, **SIZES)
    write_family(Path("llada2"), "llada2.0", std=0.5, **SIZES | EXPERTS)
    for folder in map(Path, ("model", "weak", "sdar", "llada2")):
        weights = load_file(folder / "model.safetensors")
        save_file({name: value.bfloat16() for name, value in weights.items()}, folder / "model.safetensors")
        for path in folder.glob("tokenizer.json"):
            path.write_text(json.dumps(read_json(path), separators=",:"))
    config = Path("sdar/config.json")  # declared, so that A2D can use this tokenizer too
    (mask,) = (t["id"] for t in read_json(Path("sdar/tokenizer.json"))["added_tokens"] if t["content"] == "<|MASK|>")
    config.write_text(json.dumps(read_json(config) | {"mask_token_id": mask}))


def write_stored():
    for folder in ("configs", "answers"):
        Path(folder).mkdir()
    for name in calls.RUNS | calls.NEAR_RUNS:
        folder = Path("folders", name)
        calls.run_eval(name, folder)
        if name in ("tuned", "config"):
            Path("configs", f"{name}.yaml").write_text(command("config", folder))
        command("report", folder)
        for path in folder.glob("report*"):
            if path.suffix != ".csv" and (name, path.name) != ("tuned", "report.md"):  # one is enough for the digests
                path.unlink()
    for name in calls.ANSWER_FILES:
        calls.write_answers(name, f"answers/{name}.jsonl")


def write_results():
    models = calls.load_models(Path.cwd())
    with serving(Path.cwd(), *calls.SERVER.split()) as server:
        replies = {name: server.ask(*request) for name, request in calls.REQUESTS.items()}
    results = {
        "tokens": {case: calls.streamed(models, case) for case in calls.CASES},
        "near": {case: calls.streamed_with_confidences(models, case) for case in calls.NEAR_CASES},
        "traces": {case: calls.traced(models, case) for case in calls.TRACED},
        "likelihoods": {case: calls.scored(models, case) for case in calls.LIKELIHOODS},
        "replies": {name: {key: reply[key] for key in ("choices", "usage")} for name, reply in replies.items()},
        "speed": {"keys": list(calls.measured_speeds()[0])},
    }
    Path("results").mkdir()
    for name, cases in results.items():
        lines = [f"  {json.dumps(case)}: {json.dumps(result, separators=',:')}" for case, result in cases.items()]
        Path("results", f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if (calls.RELEASED / "results").exists():
        raise SystemExit(f"{calls.RELEASED} is already written")
    with tempfile.TemporaryDirectory() as scratch:
        with chdir(calls.RELEASED):
            write_models()
        calls.copy_release(Path(scratch))
        with chdir(scratch):
            write_stored()
            write_results()
            for name in ("a2d", "inputs"):
                shutil.rmtree(name)
            for path in [Path("log"), *Path().rglob(".*lock")]:
                path.unlink()
            copy_fixtures(Path.cwd(), calls.RELEASED, str(Path.cwd()), PLACEHOLDER)
