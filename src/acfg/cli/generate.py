"""`acfg generate`."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

import acfg
from acfg.cli import live
from acfg.cli import options as o
from acfg.cli.terminal import note, print_json, progress_bar, visible
from acfg.settings import BATCH_TOKENS, Settings, check_batch
from acfg.tables import Row, read_rows, read_text

if TYPE_CHECKING:
    from acfg.generation import Step
    from acfg.models import Model
    from acfg.sequence import Generation


def generate(
    context: Context,
    prompt: Annotated[str | None, Argument(help="The text to answer or continue.  [default: standard input]")] = None,
    input: Annotated[
        Path | None, Option(help="Prompts: text (one a line), or JSONL, JSON or CSV with `prompt`.")
    ] = None,
    json: o.Json = False,
    infill: Annotated[bool, Option("--infill", help="Fill each [MASK] or [MASK*N] in the prompt.")] = False,
    chat: Annotated[
        bool | None, Option("--chat/--no-chat", help="Apply the chat template.  [default: if it is a chat model]")
    ] = None,
    model: o.Model = None,
    revision: o.Revision = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "auto",
    trust_remote_code: o.Trust = False,
    compile: o.Compile = False,
    guidance: o.Guidance = "adaptive",
    scale: o.Scale = None,
    rho: o.Rho = None,
    scope: o.Scope = None,
    measure: o.Measure = None,
    length: o.Length = None,
    steps: o.Steps = None,
    block: o.Block = None,
    temperature: o.Temperature = None,
    top_k: o.TopK = None,
    top_p: o.TopP = None,
    seed: o.Seed = 0,
    n: Annotated[int, Option("--n", "-n", help="Samples for each prompt.")] = 1,
    order: o.Order = None,
    schedule: o.Schedule = None,
    stop: Annotated[list[str] | None, Option(help="End the answer before this text. May be repeated.")] = None,
    stop_at_eos: Annotated[bool, Option(help="End the answer at its first end token.")] = True,
    defer_eos: o.DeferEos = None,
    cache: o.Cache = None,
    refresh: o.Refresh = None,
    refresh_first: o.RefreshFirst = None,
    threshold: o.Threshold = None,
    batch_size: o.BatchSize = None,
    batch_tokens: o.BatchTokens = BATCH_TOKENS,
) -> None:
    """Write text with a masked diffusion model, under guidance."""
    options = o.sampler_options(context.params)
    check_batch(batch_size, batch_tokens)
    rows = _read_prompts(prompt, input)

    from acfg.guidance import from_name
    from acfg.prompts import PromptError, uses_chat

    chosen = from_name(guidance, scale=scale, rho=rho, scope=scope, measure=measure)
    loaded = o.load_model(context.params)
    prompts = [row.fields["prompt"] for row in rows]
    try:
        stream = acfg.stream(loaded, prompts, chosen, batch_size=batch_size, batch_tokens=batch_tokens, **options)
    except PromptError as error:
        raise ValueError(f"{rows[error.index].where}: {error.cause}" if input else error.cause) from None
    templated = uses_chat(loaded, Settings.of(options))
    note(_describe(loaded, chosen, templated, chat))

    total = len(rows) * n
    if total == 1 and not input and not json and sys.stdout.isatty():
        live.watch(loaded, stream, lead="" if templated or infill else prompts[0])
        return
    for index, result in enumerate(_in_order(stream, total)):
        if json:
            print_json(_record(rows[index // n], result))
        else:  # several answers stay one a line, like their prompts
            text = result.text.replace("\\", "\\\\").replace("\n", "\\n") if input or n > 1 else result.text
            print(visible(text), flush=True)


def _read_prompts(prompt: str | None, path: Path | None) -> list[Row]:
    if path is not None:
        if prompt is not None:
            raise ValueError("give a prompt or --input, not both")
        return read_rows(path, ["prompt"])
    if prompt is None:
        prompt = "" if sys.stdin.isatty() else read_text(Path("-")).removesuffix("\n")
        if not prompt:
            raise ValueError('give a prompt, as in: acfg generate "The history of the city begins", or --input FILE')
    return [Row("the prompt", {"prompt": prompt})]


def _describe(model: "Model", guidance: object, templated: bool, asked: bool | None) -> str:
    framing = "chat template applied" if templated else "no chat template"
    if asked is None and model.tokenizer.is_chat == templated:
        framing += " (--no-chat overrides)" if templated else " (not a chat model)"
    dtype = str(model.dtype).removeprefix("torch.")
    return f"{model.family} on {model.device} in {dtype}; {framing}; {guidance or 'no guidance'}"


def _in_order(steps: Iterable["Step"], total: int) -> Iterator["Generation"]:
    """Each result as soon as those before it are out, with a progress bar."""
    finished: dict[int, Generation] = {}
    released = 0
    with progress_bar() as bar:
        task = bar.add_task("answers", total=total)
        for step in steps:
            if step.result:
                finished[step.index] = step.result
                bar.advance(task)
            while released in finished:
                yield finished.pop(released)
                released += 1


def _record(row: Row, result: "Generation") -> dict[str, Any]:
    """The row's own fields, then the result's. A field that has a result's name is kept as `input_NAME`."""
    outputs, fields = asdict(result), {}
    for name, value in row.fields.items():
        key = name
        while key in outputs or (key != name and key in row.fields):
            key = f"input_{key}"
        fields[key] = value
    return fields | outputs
