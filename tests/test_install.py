"""acfg as others get it: from a wheel, without the extras, and without a network."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import acfg
from tests.support import results_of

EXTRAS = ["lm_eval", "datasets", "scipy", "matplotlib", "fastapi", "uvicorn", "torchao", "transformers"]
EXTRAS += ["bitsandbytes", "jsonschema", "outlines_core"]
# All in one process, since each new one would import torch again.
RUN_COMMANDS = f"""
import contextlib, io, json, sys
sys.modules.update(dict.fromkeys({EXTRAS}))
import acfg.cli

outcomes = []
for arguments in json.loads(sys.argv[1]):
    sys.argv = ["acfg", *arguments]
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            acfg.cli.main()
        except SystemExit as exit:
            outcomes.append([exit.code, errors.getvalue()])
with open("outcomes.json", "w") as file:
    json.dump([acfg.__file__, outcomes], file)
"""


def test_a_wheel_runs_outside_the_checkout_without_any_extra(tiny_folder, tmp_path):
    root, site = Path(__file__).parent.parent, tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, root], check=True)
    model = ["--model", str(tiny_folder), "--length", "2"]
    extras_needed = {
        ("generate", "Hi", *model, "--trace", "t.html"): None,
        ("eval", "--tasks", "sudoku_generated:12", "--limit", "1", "--out", "run", *model): None,
        (
            "eval",
            "--tasks",
            "sudoku_generated:12",
            "--limit",
            "3",
            "--out",
            "solved",
            "--model",
            "builtin:puzzles",
        ): None,
        ("eval", "--tasks", "piqa", "--out", "run"): "eval",
        ("check", "--model", "builtin:puzzles"): None,
        ("report", "run"): "eval",
        ("serve",): "serve",
        ("generate", "Hi", *model, "--quantize", "int8"): "quantize",
        ("generate", "Hi", *model, "--quantize", "nf4"): "quantize",
        ("generate", "Hi", *model, "--regex", "a"): "structured",
    }
    command = [sys.executable, "-c", RUN_COMMANDS, json.dumps(list(extras_needed))]
    subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path)}, check=True
    )

    source, outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    assert Path(source).is_relative_to(site) and "showHeat" in (tmp_path / "t.html").read_text()
    assert [row["value"] for row in results_of(tmp_path / "solved")["rows"]] == [1]
    for extra, (status, errors) in zip(extras_needed.values(), outcomes, strict=True):
        assert status == (2 if extra else 0), errors
        assert not extra or f'-m pip install "acfg[{extra}]"' in errors


def test_without_a_network(tiny, tiny_folder, tmp_path):
    cached, commit = tmp_path / "models--someone--cached", "a" * 40
    shutil.copytree(tiny_folder, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    flags = ["--device", "cpu", "--length", "3", "--json"]
    with socket.socket() as deaf:  # bound, but not listening
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        commands = [["generate", "Hi", "--model", f"someone/{name}", *flags] for name in ("cached", "absent")]
        command = [sys.executable, "-c", RUN_COMMANDS, json.dumps(commands)]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | hub, capture_output=True, text=True, timeout=120)
    _, (_, (status, errors)) = json.loads((tmp_path / "outcomes.json").read_text())
    assert str(acfg.generate(tiny, "Hi", length=3)[0].ids) in done.stdout, done.stderr
    assert status == 2 and "could not be fetched from the Hub" in errors and "Retry" not in errors + done.stderr
