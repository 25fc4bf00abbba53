"""Wrote 76126e2/ from its inputs/. To record a later release, adapt this file.

With a checkout of the release in RELEASE: `PYTHONPATH=RELEASE/src python -m tests.compat.record RELEASE`.
Fixtures are never rewritten: they stand for the files that users have.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
import typer.main
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import acfg.cli

from . import v0_3
from .client import serving
from .support import PLACEHOLDER, command, copy_fixtures, run_eval, write_answers


def write_judge():
    torch.manual_seed(0)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file="sdar/tokenizer.json", eos_token="<|endoftext|>")
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    config = GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1, n_positions=64, **ends)
    GPT2LMHeadModel(config).save_pretrained("judge")
    tokenizer.save_pretrained("judge")


def write_stored():
    for folder in ("configs", "answers"):
        Path(folder).mkdir()
    v0_3.evaluated("folders/python")
    for name in v0_3.RUNS:
        run_eval(v0_3, name, f"folders/{name}")
        Path("configs", f"{name}.yaml").write_text(command("config", f"folders/{name}"))
    for folder in Path("folders").iterdir():
        command("report", folder)
        for path in folder.glob("report*"):
            if path.suffix != ".csv":  # their layout is not promised
                path.unlink()
    for name in v0_3.ANSWER_FILES:
        write_answers(v0_3, name, f"answers/{name}.jsonl")


def write_results(release):
    with serving(Path.cwd(), *v0_3.SERVER.split()) as server:
        replies = {name: server.ask(*request) for name, request in v0_3.REQUESTS.items()}
        schema = server.ask("/openapi.json")
    reference = (release / "docs/python.md").read_text()
    results = {
        "tokens": {case: v0_3.generated(case) for case in v0_3.GENERATED},
        "trace": v0_3.traced(),
        "replies": {name: {key: reply[key] for key in ("choices", "usage")} for name, reply in replies.items()},
        **v0_3.surface(reference, typer.main.get_command(acfg.cli.app), schema),
    }
    results["server"] = {name: results.pop(name) for name in ("routes", "fields")}
    Path("results").mkdir()
    for name, cases in results.items():
        lines = [f"  {json.dumps(case)}: {json.dumps(result)}" for case, result in cases.items()]
        Path("results", f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    release = Path(sys.argv[1]).resolve()
    if (v0_3.FOLDER / "results").exists() or not Path(acfg.__file__).is_relative_to(release):
        raise SystemExit(f"{v0_3.FOLDER} is already written, or acfg is not the one in {release}")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        v0_3.copy_release(Path(scratch))
        write_judge()
        write_stored()
        write_results(release)
        for name in ("model", "sdar", "inputs"):
            shutil.rmtree(name)
        for path in [Path("log"), *Path().rglob(".*lock")]:
            path.unlink()
        copy_fixtures(Path.cwd(), v0_3.FOLDER, str(Path.cwd()), PLACEHOLDER)
