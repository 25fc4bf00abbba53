"""`acfg check`."""

import gc
from collections.abc import Callable, Iterator
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from acfg.cli import building
from acfg.cli import options as o
from acfg.cli.terminal import print_json, print_text

if TYPE_CHECKING:
    from torch import Tensor

    from acfg.selftest.samples import Result


@o.with_flags(o.MODEL)
def check(
    json: Annotated[bool, Option("--json", help="Print one JSON object, to paste into a bug report.")] = False,
    chat: o.Chat = None,
    **flags: Any,
) -> None:
    """Test the engine and the model on this machine, in about a minute. The exit status is 1 if a check fails."""
    import torch

    from acfg.evals.identity import environment
    from acfg.selftest.capacity import capacity, save_throughput
    from acfg.selftest.engine import engine_checks
    from acfg.selftest.samples import samples_for
    from acfg.selftest.sanity import sanity_checks

    unquantized = _unquantized_logits(flags) if flags["quantize"] else None
    model, results = building.load_model(flags), []
    info = {"model": model.name, "family": model.family, "dtype": str(model.dtype).removeprefix("torch.")}
    info |= {name: flags[name] for name in ("quantize", "compile", "adapter")} | environment(model)
    if not json:
        print_text(f"{model.name} ({model.family}) on {info['device_name']} ({model.device}) in {info['dtype']}")
    samples, measured = samples_for(model), dict[str, Any]()

    def measure_speed() -> Iterator["Result"]:
        measured.update(capacity(model, samples[0]))
        # Save the speed under every name of this device and dtype, so that --dry-run finds it under any of them.
        devices, dtypes = (flags["device"], model.device.type, str(model.device)), (flags["dtype"], info["dtype"])
        for device, dtype in product(devices, dtypes):
            key = building.throughput_key(flags | {"device": device, "dtype": dtype})
            save_throughput(key, measured | {"device_name": info["device_name"]})
        yield from ()

    groups = {
        # The engine checks mask whole answers, because a confident prediction would hide small errors.
        "engine": lambda: engine_checks(model, samples_for(model, every=1), flags["compile"], unquantized),
        "sense": lambda: sanity_checks(model, samples, chat),
        "speed": measure_speed,
    }
    with torch.inference_mode():
        for result in (result for name, group in groups.items() for result in _run_checks(name, group)):
            results.append(result)
            if not json:
                print_text(f"{result.status:8}{result.name:14}{result.found}")
                if result.cause:
                    print_text(f"        Likely cause: {result.cause}.")
    passed = all(result.status != "failed" for result in results)
    if json:
        print_json(info | {"passed": passed, "checks": [result._asdict() for result in results]} | measured)
    else:
        for line in (*_capacity_lines(measured), "All checks passed." if passed else "A check failed."):
            print_text(line)
    raise Exit(0 if passed else 1)


def _run_checks(name: str, checks: Callable[[], Iterator["Result"]]) -> Iterator["Result"]:
    """Run a group of checks. A crash becomes a failed result, so that the other groups still run."""
    from acfg.selftest.samples import Result

    try:
        yield from checks()
    except Exception as error:
        cause = "this device, or this version of torch, cannot run a part of acfg. Send us the output of --json"
        yield Result(name, "failed", f"{type(error).__name__}: {error!s:.300}", cause)


def _unquantized_logits(flags: dict[str, Any]) -> "Tensor | None":
    """Logits of the unquantized model, or None if it does not fit. It is freed before the quantized model loads."""
    import torch

    from acfg.models import runner_of
    from acfg.models.hardware import choose_device
    from acfg.models.memory import is_out_of_memory
    from acfg.selftest.engine import target_logits
    from acfg.selftest.samples import samples_for

    def logits() -> "Tensor":
        model = building.load_model(flags | {"quantize": None, "compile": False})
        return target_logits(runner_of(model), samples_for(model, every=1), model.mask_id).cpu()

    result = None
    try:
        result = torch.inference_mode()(logits)()
    except (ValueError, RuntimeError, MemoryError) as error:  # other errors appear again at the next load
        if not isinstance(error, ValueError) and not is_out_of_memory(error):
            raise
    gc.collect()
    if (device := choose_device(flags["device"])).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    return result


def _capacity_lines(measured: dict[str, Any]) -> Iterator[str]:
    if not measured:
        return
    yield (
        f"On sequences of {measured['sequence_tokens']} tokens, exact A-CFG generates "
        f"{measured['tokens_a_second']:.3g} tokens a second, "
        f"and {measured['batch_tokens_a_second']:.3g} in a batch of {measured['batch']}."
    )
    sizes = {name: measured[f"{name}_bytes"] for name in ("peak", "free")}
    yield f"Memory: {', '.join(f'{size / 1e9:.1f} GB {name}' for name, size in sizes.items() if size)}."
    if batch := measured["largest_cached_batch"]:
        yield f"Estimated largest batch whose KV caches fit in memory: {batch:,} guided sequences of 1,024 tokens."
