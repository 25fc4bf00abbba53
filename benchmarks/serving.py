"""Load-tests a local `acfg serve` with mixed requests, and checks every reply against `acfg.generate`."""

import argparse
import json
import random
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

import psutil

import acfg
from acfg.method.options import build, find
from benchmarks.meters import ratio
from reference.checkpoint import write_checkpoint
from reference.families import write_family

CLIENTS = 16
GUIDANCES = ("none", "static", "adaptive", "random", "short", "negative", "model")
NEGATIVE = "abc de"
SETTINGS = [{"length": 8}, {"length": 12, "block": 6, "steps": 6, "temperature": 1.0, "seed": 1, "cache": "weak"}]


def make_request(rng: random.Random) -> dict[str, Any]:
    text = "".join(rng.choices("abcdé€ ", k=rng.randint(5, 40)))
    prompt = {"messages": [{"role": "user", "content": text}]} if rng.random() < 0.5 else {"prompt": text}
    return prompt | rng.choice(SETTINGS) | {"guidance": rng.choice(GUIDANCES), "stream": rng.random() < 0.5}


def send(port: int, request: dict[str, Any]) -> HTTPConnection:
    connection = HTTPConnection("127.0.0.1", port)
    route = "/v1/chat/completions" if "messages" in request else "/v1/completions"
    connection.request("POST", route, json.dumps(request), {"Content-Type": "application/json"})
    return connection


def ask(port: int, request: dict[str, Any]) -> str | None:
    """The reply's text, or None if it failed."""
    connection = send(port, request)
    response = connection.getresponse()
    body = response.read().decode()
    connection.close()
    if response.status != 200 or (request["stream"] and not body.endswith("[DONE]\n\n")):
        return None
    choices = [
        json.loads(part)["choices"][0] for part in (re.findall("data: ({.*)", body) if request["stream"] else [body])
    ]
    return "".join(c["text"] if "text" in c else c.get("message", c.get("delta")).get("content", "") for c in choices)


def generate(model: acfg.Model, weak: acfg.Model, requests: list[dict[str, Any]]) -> list[str]:
    """Compute the expected replies, with one `acfg.generate` call for each kind of request."""
    kinds, texts = defaultdict(list), [""] * len(requests)
    options = {"negative": {"negative_prompt": NEGATIVE}, "model": {"weak_model": weak}}
    for i, request in enumerate(requests):
        kinds[request["guidance"], request["length"], "messages" in request].append(i)
    for (name, length, chat), indices in kinds.items():
        settings = next(each for each in SETTINGS if each["length"] == length)
        prompts = [requests[i]["messages" if chat else "prompt"] for i in indices]
        results = acfg.generate(model, prompts, build(find(name), options.get(name, {})), chat=chat, **settings)
        for i, result in zip(indices, results, strict=True):
            texts[i] = result.text
    return texts


def run_load_test(models: list[acfg.Model], port: int, server: psutil.Process, count: int, rounds: int) -> int:
    """Time the server and `acfg.generate` on the same requests. Return how many replies failed or were wrong."""
    rng, seconds, failures = random.Random(0), {"server": 0.0, "generate": 0.0}, 0
    for round_number in range(1, rounds + 1):  # alternate, so that a slow period affects both equally
        requests, started = [make_request(rng) for _ in range(count // rounds)], time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            replies = list(clients.map(partial(ask, port), requests))
        served = time.perf_counter()
        failures += sum(ours != theirs for ours, theirs in zip(replies, generate(*models, requests), strict=True))
        seconds["server"] += served - started
        seconds["generate"] += time.perf_counter() - served
        sent, memory = round_number * len(requests), server.memory_info().rss / 2**20
        print(f"{sent} requests: {failures} failed or wrong; the server uses {memory:.0f} MiB", flush=True)
    print(f"The server took {seconds['server']:.1f} s and acfg.generate {seconds['generate']:.1f} s: ", end="")
    print(f"{seconds['generate'] / seconds['server']:.2f}x its throughput")
    return failures


def time_short_request(port: int, rounds: int = 7) -> None:
    """Time a short request alone, and while a request for 32 answers is running."""
    short = {"prompt": "A short question", "length": 16, "stop_at_eos": False, "stream": False}
    large = short | {"prompt": "A longer question, asked many times", "length": 64, "n": 32, "temperature": 1}

    def timed() -> float:
        started = time.perf_counter()
        assert ask(port, short) is not None
        return time.perf_counter() - started

    alone, beside = [], []
    for _ in range(rounds):
        alone.append(timed())
        connection = send(port, large)
        time.sleep(0.5)  # wait until the large request fills the batch
        beside.append(timed())
        connection.close()
        ask(port, short)  # wait until the large request's last step has ended
    print(f"A short request takes {median(alone):.2f} s alone, and {ratio(beside, alone)} that time beside n=32")


def write_model(folder: Path, family: str, layers: int, width: int) -> Path:
    if family == "llada":
        return write_checkpoint(folder, layers, width, 3 * width, chat=True, sharpness=2)
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 3 * width, "head_dim": width // 4}
    write_family(folder, family, std=2 * width**-0.5, **sizes)
    return folder


@contextmanager
def serving(model: Path, weak: Path) -> Iterator[tuple[int, psutil.Process]]:
    flags = [f"--model={model}", f"--weak-model={weak}", f"--negative-prompt={NEGATIVE}", "--port=0", "--device=cpu"]
    with psutil.Popen([sys.executable, "-m", "acfg", "serve", *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r":(\d+)/v1", process.stderr.readline())[1])
            # Drain the server's log, so that the pipe never fills.
            Thread(target=process.stderr.read, daemon=True).start()
            yield port, process
        finally:
            process.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--family", choices=["llada", "sdar"], default="llada")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--width", type=int, default=512)
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        sizes = {"model": arguments.layers, "weak": arguments.layers // 2}
        folders = [write_model(Path(name, key), arguments.family, n, arguments.width) for key, n in sizes.items()]
        with serving(*folders) as (port, process):
            models = [acfg.load(folder, device="cpu") for folder in folders]
            failed = run_load_test(models, port, process, arguments.requests, arguments.rounds)
            time_short_request(port)
    sys.exit(bool(failed))
