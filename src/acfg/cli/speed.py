"""`acfg speed`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from acfg.cli import building
from acfg.cli import options as o
from acfg.cli.terminal import note, print_json, print_table, print_text
from acfg.errors import PromptError, check_integer, check_number
from acfg.report.tables import Table
from acfg.settings import ENCODER_LENGTH, SPEED_BLOCK
from acfg.util.progress import Progress

if TYPE_CHECKING:
    from acfg.sampling.fidelity import Point

LENGTH = 64  # two blocks are enough to show a cache's speedup, and much faster than the usual length
SETTINGS = {name: o.SAMPLER[name] for name in ("seed", "temperature", "top_k", "top_p", "order", "stop", "suffix")} | {
    "length": o.Flag(int, f"The answer length in tokens.  [default: {LENGTH}, or {ENCODER_LENGTH} for encoders]"),
    "block": o.Flag(int, f"Fill the answer in blocks of this size.  [default: {SPEED_BLOCK}, or as trained]"),
}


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

    from acfg.sampling.fidelity import measure, recommend

    guidance, model = building.one_guidance(flags), building.load_model(flags)
    note(building.describe(model))
    options.setdefault("length", min(model.default_length, LENGTH))
    options.setdefault("block", model.block or SPEED_BLOCK)
    try:
        with Progress("measuring", logged=True, quiet_seconds=10) as progress:
            points = measure(model, prompts, guidance, options, batch, rounds, progress.show)
    except PromptError as error:
        raise ValueError(f"{rows[error.index].where}: {error.cause}") from None
    best = recommend(points, tolerance)
    if json:
        for point in points:
            measured = {"speed": point.speed, "tokens_a_second": point.tokens_a_second} | asdict(point.fidelity)
            print_json(measured | {"recommended": point is best})
        return
    print_table(_table(points))
    print_text(f"Take --speed {best.speed}: it is the fastest with a relative KL error of at most {tolerance}.")
    if best.speed == "fastest":
        print_text("It unmasks several tokens per step, and the error does not measure that.")
    if best.speed != "exact":
        print_text(f"To check your scores, run: acfg eval --speed exact,{best.speed} --block {options['block']}")


def _table(points: list["Point"]) -> Table:
    header = ["--speed", "tokens a second", "speedup", "KL error", "same top token", "same output", "tokens a step"]
    notes = [
        "KL error: KL from the exact guided prediction, relative to unguided decoding (0 is exact, 1 is as far as no "
        "guidance), ± its standard error over the prompts.",
        "Same output: the fraction of the generated tokens that match the exact answer.",
    ]
    table = Table("Speed and fidelity", header, [], notes=notes)
    for point in points:
        fidelity, speedup = point.fidelity, point.tokens_a_second / points[0].tokens_a_second
        error = f"{fidelity.share:.2f}" + (f" ± {fidelity.share_stderr:.2f}" if fidelity.share_stderr else "")
        same = [f"{fidelity.same_top:.0%}", f"{fidelity.same_written:.0%}", f"{fidelity.tokens_a_step:.1f}"]
        table.rows.append([point.speed, f"{point.tokens_a_second:.1f}", f"{speedup:.1f}x", error, *same])
    return table
