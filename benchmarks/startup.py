"""Measures the CPU time and memory that `acfg eval` needs before its first answer, for all of MMLU at 25 settings.

    python -m benchmarks.startup DATA_DIR [OTHER_CHECKOUT ...]

The model has one small layer and ModernBERT's tokenizer, so the network takes almost no time.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import transformers

from acfg.settings import MODEL

SWEEP = "--tasks mmlu --guidance none,static,adaptive --scale 0.5,1,1.5,2 --rho 0.1,0.3,0.5,0.7,0.9 --device cpu"
POLL_SECONDS = 0.2


def write_model(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.AutoConfig.from_pretrained(MODEL, layer_types=["full_attention"], **sizes)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def measure(checkout, model, data_dir, out):
    """Return the CPU seconds and peak MiB until the first answer, and the wall-clock seconds until the first output."""
    command = [sys.executable, "-m", "acfg", "eval", *SWEEP.split(), "--batch-size", "1"]
    command += ["--model", model, "--data-dir", data_dir, "--out", out / "run"]
    environment = os.environ | {"PYTHONPATH": str(Path(checkout, "src").absolute())}
    started, first_output, peak = time.monotonic(), None, 0
    with (out / "log").open("w") as log, subprocess.Popen(command, env=environment, stderr=log) as child:
        process = psutil.Process(child.pid)
        try:
            while not any(b'"key"' in path.read_bytes() for path in out.glob("run/answers/*")):
                if child.poll() is not None:
                    raise SystemExit((out / "log").read_text())
                peak = max(peak, process.memory_info().rss)
                if first_output is None and (out / "log").stat().st_size:
                    first_output = time.monotonic() - started
                time.sleep(POLL_SECONDS)
            return sum(process.cpu_times()[:2]), peak / 2**20, first_output
        finally:
            child.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir")
    parser.add_argument("others", nargs="*")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        write_model(model := Path(scratch, "model"))
        for i, checkout in enumerate([Path(__file__).parents[1], *arguments.others]):
            (out := Path(scratch, str(i))).mkdir()
            seconds, memory, first_output = measure(checkout, model, arguments.data_dir, out)
            print(f"{checkout}: {seconds:.1f} s, {memory:.0f} MiB, first output after {first_output:.1f} s", flush=True)


if __name__ == "__main__":
    main()
