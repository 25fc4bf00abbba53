"""`acfg check`. It saves the speed that it measures, for the time estimate of `acfg eval --dry-run`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from json import dumps
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from acfg.cli import building
from acfg.cli import options as o
from acfg.cli.terminal import print_json, show
from acfg.evals.tasks.task import digest
from acfg.settings import MODEL
from acfg.util.reading import read_json
from acfg.util.writing import cache_folder, write_text

FORMAT_VERSION = 1


@o.with_flags(o.MODEL)
def check(
    json: Annotated[bool, Option("--json", help="Print one JSON object, to paste into a bug report.")] = False,
    chat: o.Chat = None,
    **flags: Any,
) -> None:
    """Test the engine and the model on this machine, in about a minute. The exit status is 1 if a check fails."""
    from acfg import selftest
    from acfg.evals.identity import environment

    load_plain = partial(building.load_model, flags | {"quantize": None, "compile": False})
    unquantized = selftest.unquantized_logits(load_plain, flags["device"]) if flags["quantize"] else None
    model, results, measured = building.load_model(flags), list[selftest.Result](), dict[str, Any]()
    info = {"model": model.name, "family": model.family, "dtype": str(model.dtype).removeprefix("torch.")}
    info |= {name: flags[name] for name in ("quantize", "compile", "adapter")} | environment(model)

    def say(text: str) -> None:
        if not json:
            show(text)

    say(f"{model.name} ({model.family}) on {info['device_name']} ({model.device}) in {info['dtype']}")
    for result in selftest.all_checks(model, chat, flags["compile"], unquantized, measured):
        results.append(result)
        say(f"{result.status:8}{result.name:14}{result.found}")
        if result.cause:
            say(f"        Likely cause: {result.cause}.")
    if measured:
        # Save the speed under every name of this device and dtype, so that --dry-run finds it under any of them.
        devices, dtypes = (flags["device"], model.device.type, str(model.device)), (flags["dtype"], info["dtype"])
        saved = dumps({"format_version": FORMAT_VERSION, "device_name": info["device_name"]} | measured)
        for device, dtype in product(devices, dtypes):
            with suppress(OSError, ValueError):  # if the cache folder is not writable, only the time estimate is lost
                write_text(_speed_file(flags | {"device": device, "dtype": dtype}), saved, makes_folder=True)
        for line in _capacity_lines(measured):
            say(line)
    passed = all(result.status != "failed" for result in results)
    say("All checks passed." if passed else "A check failed.")
    if json:
        print_json(info | {"passed": passed, "checks": [result._asdict() for result in results]} | measured)
    raise Exit(0 if passed else 1)


def _capacity_lines(measured: dict[str, Any]) -> Iterator[str]:
    yield (
        f"On sequences of {measured['sequence_tokens']} tokens, exact A-CFG generates "
        f"{measured['tokens_a_second']:.3g} tokens a second, "
        f"and {measured['batch_tokens_a_second']:.3g} in a batch of {measured['batch']}."
    )
    sizes = {name: measured[f"{name}_bytes"] for name in ("peak", "free")}
    yield f"Memory: {', '.join(f'{size / 1e9:.1f} GB {name}' for name, size in sizes.items() if size)}."
    if batch := measured["largest_cached_batch"]:
        yield f"Estimated largest batch whose KV caches fit in memory: {batch:,} guided sequences of 1,024 tokens."


def _speed_file(flags: building.Values) -> Path:
    model = flags["model"] or MODEL
    key = {name: flags[name] for name in ("device", "dtype", "quantize", "compile")}
    key["model"] = os.path.abspath(model) if os.path.isdir(model) else model
    return cache_folder() / "throughput" / f"{digest(key)}.json"


def saved_speed(flags: building.Values) -> dict[str, Any] | None:
    with suppress(ValueError):
        if (saved := read_json(_speed_file(flags))).get("format_version") == FORMAT_VERSION:
            return saved
    return None
