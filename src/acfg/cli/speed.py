"""`acfg speed`."""

from typing import Annotated, Any

from typer import Argument, Option

from acfg.cli import building
from acfg.cli import options as o
from acfg.cli.terminal import note, print_json, show
from acfg.errors import PromptError, check_integer, check_number
from acfg.report.tables import Table
from acfg.settings import ENCODER_LENGTH, SPEED_BLOCK
from acfg.util.progress import Progress

LENGTH = 64  # two blocks are enough to show a cache's speedup, and much faster than the usual length
SETTINGS = {name: o.SAMPLER[name] for name in ("seed", "temperature", "top_k", "top_p", "order", "stop", "suffix")} | {
    "length": o.Flag(int, f"The answer length in tokens.  [default: {LENGTH}, or {ENCODER_LENGTH} for encoders]"),
    "block": o.Flag(int, f"Fill the answer in blocks of this size.  [default: {SPEED_BLOCK}, or as trained]"),
}
HEADER = ["--speed", "tokens a second", "speedup", "KL error", "same top token", "same output", "tokens a step"]
NOTES = [
    "KL error: KL from the exact guided prediction, relative to unguided decoding (0 is exact, 1 is as far as no "
    "guidance), ± its standard error over the prompts.",
    "Same output: the fraction of the generated tokens that match the exact answer.",
]


@o.with_flags(o.MODEL | o.ONE_GUIDANCE | SETTINGS | o.BATCH)
def speed(
    prompt: Annotated[str | None, Argument(help="A typical prompt of yours.  [default: standard input]")] = None,
    input: o.Input = None,
    limit: Annotated[int, Option(help="Use only this many prompts from the file.")] = 4,
    tolerance: Annotated[float, Option(help="The largest relative KL error to accept.")] = 0.5,
    rounds: Annotated[int, Option(help="How many times to time each speed.")] = 3,
    chat: o.Chat = None,
    json: o.Json = False,
    **flags: Any,
) -> None:
    """Measure each --speed on your model and prompts, and recommend one."""
    check_integer("limit", limit)
    check_integer("rounds", rounds)
    check_number("tolerance", tolerance)
    options, batch = building.sampling_settings(flags, chat=chat), building.batch_options(flags)
    rows, prompts = building.read_prompts(prompt, input, limit)

    from acfg.sampling.fidelity import measure

    guidance, model = building.one_guidance(flags), building.load_model(flags)
    note(building.describe(model))
    options.setdefault("length", min(model.default_length, LENGTH))
    options.setdefault("block", model.block or SPEED_BLOCK)
    try:
        with Progress("measuring", logged=True, quiet_seconds=10) as progress:
            points = measure(model, prompts, guidance, options, batch, rounds, progress.show)
    except PromptError as error:
        raise ValueError(f"{rows[error.index].where}: {error.cause}") from None
    close = [point for point in points if (point["share"] or 0) <= tolerance]  # `exact` always is
    best = max(close, key=lambda point: point["tokens_a_second"])["speed"]
    if json:
        for point in points:
            print_json(point | {"recommended": point["speed"] == best})
        return
    advice = f"Take --speed {best}: it is the fastest with a relative KL error of at most {tolerance}."
    show(Table("Speed and fidelity", HEADER, [_row(point, points[0]) for point in points], NOTES), advice)
    if best == "fastest":
        show("It unmasks several tokens per step, and the error does not measure that.")
    if best != "exact":
        show(f"To check your scores, run: acfg eval --speed exact,{best} --block {options['block']}")


def _row(point: dict[str, Any], exact: dict[str, Any]) -> list[str]:
    rates = f"{point['tokens_a_second']:.1f}", f"{point['tokens_a_second'] / exact['tokens_a_second']:.1f}x"
    error = f"{point['share']:.2f}" + (f" ± {point['share_stderr']:.2f}" if point["share_stderr"] else "")
    same = f"{point['same_top']:.0%}", f"{point['same_written']:.0%}"
    return [point["speed"], *rates, error, *same, f"{point['tokens_a_step']:.1f}"]
