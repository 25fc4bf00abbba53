"""`acfg check`."""

import gc
from collections.abc import Callable, Iterator
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from acfg.cli import options as o
from acfg.cli.prompts import Chat
from acfg.cli.tables import print_text
from acfg.cli.terminal import print_json

if TYPE_CHECKING:
    from torch import Tensor

    from acfg.selftest.samples import Result


@o.sharing(o.MODEL)
def check(
    json: Annotated[bool, Option("--json", help="Print one JSON object, to paste into a bug report.")] = False,
    chat: Chat = None,
    **flags: Any,
) -> None:
    """Test the engine and the model on this machine, in about a minute. The exit status is 1 if a check fails."""
    import torch

    from acfg.evals.identity import environment
    from acfg.selftest.capacity import capacity, keep_throughput
    from acfg.selftest.engine import engine_checks
    from acfg.selftest.samples import samples_for
    from acfg.selftest.sense import sense_checks

    unquantized = _unquantized_logits(flags) if flags["quantize"] else None
    model, results = o.load_model(flags), []
    about = {"model": model.name, "family": model.family, "dtype": str(model.dtype).removeprefix("torch.")}
    about |= {name: flags[name] for name in ("quantize", "compile", "adapter")} | environment(model)
    if not json:
        print_text(f"{model.name} ({model.family}) on {about['device_name']} ({model.device}) in {about['dtype']}")
    samples, measured = samples_for(model), dict[str, Any]()

    def measuring() -> Iterator["Result"]:
        measured.update(capacity(model, samples[0]))
        # Under every spelling of this device and type.
        devices, dtypes = (flags["device"], model.device.type, str(model.device)), (flags["dtype"], about["dtype"])
        for device, dtype in product(devices, dtypes):
            spelled = o.identifying(flags | {"device": device, "dtype": dtype})
            keep_throughput(spelled, measured | {"device_name": about["device_name"]})
        yield from ()

    groups = {
        # Whole answers are masked for the engine, since rounding and faults hardly move a prediction that is sure.
        "engine": lambda: engine_checks(model, samples_for(model, every=1), flags["compile"], unquantized),
        "sense": lambda: sense_checks(model, samples, chat),
        "speed": measuring,
    }
    with torch.inference_mode():
        for result in (result for name, group in groups.items() for result in _guarded(name, group)):
            results.append(result)
            if not json:
                print_text(f"{result.status:8}{result.name:14}{result.found}")
                if result.cause:
                    print_text(f"        Likely cause: {result.cause}.")
    passed = all(result.status != "failed" for result in results)
    if json:
        print_json(about | {"passed": passed, "checks": [result._asdict() for result in results]} | measured)
    else:
        for line in (*_capacity_lines(measured), "Every check holds." if passed else "A check failed."):
            print_text(line)
    raise Exit(0 if passed else 1)


def _guarded(name: str, checks: Callable[[], Iterator["Result"]]) -> Iterator["Result"]:
    """A crash is a finding too, and the other checks still run."""
    from acfg.selftest.samples import Result

    try:
        yield from checks()
    except Exception as error:
        cause = "this device, or this version of torch, cannot run a part of acfg. Send us the output of --json"
        yield Result(name, "failed", f"{type(error).__name__}: {error!s:.300}", cause)


def _unquantized_logits(flags: dict[str, Any]) -> "Tensor | None":
    """Before the quantized weights load, so that the two are never held together."""
    import torch

    from acfg.models import runner_of
    from acfg.models.hardware import choose_device
    from acfg.models.memory import is_out_of_memory
    from acfg.selftest.engine import at_targets
    from acfg.selftest.samples import samples_for

    def logits() -> "Tensor":
        model = o.load_model(flags | {"quantize": None, "compile": False})
        return at_targets(runner_of(model), samples_for(model, every=1), model.mask_id).cpu()

    found = None
    try:
        found = torch.inference_mode()(logits)()
    except (ValueError, RuntimeError, MemoryError) as error:  # a cause other than size shows at the next load
        if not isinstance(error, ValueError) and not is_out_of_memory(error):
            raise
    gc.collect()
    if (device := choose_device(flags["device"])).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    return found


def _capacity_lines(measured: dict[str, Any]) -> Iterator[str]:
    if not measured:
        return
    yield (
        f"Exact A-CFG on {measured['sequence_tokens']} tokens writes {measured['tokens_a_second']:.3g} tokens a "
        f"second, and {measured['batch_tokens_a_second']:.3g} in a batch of {measured['batch']}."
    )
    sizes = {name: measured[f"{name}_bytes"] for name in ("peak", "free")}
    yield f"Memory: {', '.join(f'{size / 1e9:.1f} GB {name}' for name, size in sizes.items() if size)}."
    if batch := measured["largest_cached_batch"]:
        yield f"The largest batch whose KV caches fit, by arithmetic: {batch:,} guided sequences of 1,024 tokens."
