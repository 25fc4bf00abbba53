"""acfg as others get it: from a wheel, without the extras, and without a network."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import acfg
from tests.support import running

EXTRAS = ["lm_eval", "datasets", "scipy", "matplotlib", "fastapi", "uvicorn", "torchao", "transformers"]


def test_a_wheel_runs_outside_the_checkout_without_any_extra(tiny_folder, tmp_path):
    root, site = Path(__file__).parent.parent, tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, root], check=True)
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({EXTRAS})); import acfg.cli; "
        f"assert acfg.__file__.startswith({str(site)!r}); acfg.cli.main()"
    )

    def run(*arguments):
        command, environment = (
            [sys.executable, "-c", script, *map(str, arguments)],
            os.environ | {"PYTHONPATH": str(site)},
        )
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return done.returncode, done.stderr

    model = ["--model", tiny_folder, "--length", 2]
    assert (
        run("generate", "Hi", *model, "--trace", "t.html")[0] == 0 and "showHeat" in (tmp_path / "t.html").read_text()
    )
    assert run("eval", "--tasks", "sudoku_generated:12", "--limit", 1, "--out", "run", *model)[0] == 0
    for extra, arguments in [
        ("eval", ["eval", "--tasks", "piqa", "--out", "run"]),
        ("eval", ["report", "run"]),
        ("serve", ["serve"]),
        ("quantize", ["generate", "Hi", *model, "--quantize", "int8"]),
    ]:
        status, errors = run(*arguments)
        assert status == 2 and f'-m pip install "acfg[{extra}]"' in errors


@pytest.mark.parametrize("name", ["cached", "absent"])
def test_without_a_network(tiny, tiny_folder, tmp_path, name):
    cached, commit = tmp_path / "models--someone--cached", "a" * 40
    shutil.copytree(tiny_folder, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    with socket.socket() as deaf:  # bound, but not listening
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        flags = ["--model", f"someone/{name}", "--device", "cpu", "--length", 3, "--json"]
        with running("acfg", "generate", "Hi", *flags, env=hub) as process:
            output, errors = process.communicate(timeout=120)
    if name == "cached":
        assert str(acfg.generate(tiny, "Hi", length=3)[0].ids) in output, errors
    else:
        assert process.returncode == 2 and "could not be had from the Hub" in errors and "Retry" not in errors
