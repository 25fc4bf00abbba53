"""`acfg generate`."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import acfg
from acfg.cli import building
from acfg.cli import options as o
from acfg.cli.answer_file import STAMP, AnswerFile, describe_origin, open_answer_file
from acfg.cli.terminal import LiveAnswer, note, print_json, visible
from acfg.errors import PromptError
from acfg.settings import Settings
from acfg.util import ranks
from acfg.util.progress import Progress
from acfg.util.rows import Row, readable_fields, unused_columns

MAX_TRACES = 64


@o.with_flags(o.MODEL | o.ONE_GUIDANCE | o.SAMPLER | o.ONE_SAMPLER | o.AUTHORS | o.BATCH)
def generate(
    prompt: Annotated[str | None, Argument(help="The text to answer or continue.  [default: standard input]")] = None,
    input: o.Input = None,
    out: Annotated[Path | None, Option(help="Write the answers to this JSONL file. Run again to resume.")] = None,
    json: o.Json = False,
    trace: Annotated[Path | None, Option(help="Write an HTML page that shows each denoising step.")] = None,
    logprobs: Annotated[bool, Option("--logprobs", help="Add each token's log-probability and step.")] = False,
    infill: Annotated[bool, Option("--infill", help="Fill each [MASK] or [MASK*N] in the prompt.")] = False,
    chat: o.Chat = None,
    n: Annotated[int, Option("--n", "-n", help="Answers for each prompt. Under torchrun, write -n.")] = 1,
    **flags: Any,
) -> None:
    """Generate text with a masked diffusion model and guidance."""
    own = {"infill": infill, "chat": chat, "n": n, "trace": bool(trace), "logprobs": logprobs}
    options = building.sampling_settings(flags, sampler=building.one_sampler(flags), **own)
    batch, json = building.batch_options(flags), json or logprobs
    if ranks.is_launched() and prompt is None and str(input or "-") == "-":
        raise ValueError("under torchrun, use --input FILE: the ranks cannot share standard input")
    rows, prompts = building.read_prompts(prompt, input)
    if unused := unused_columns(rows, prompts):
        note(f"Not shown to the model: {', '.join(unused):.200}")
    if trace and out:
        raise ValueError("give --trace or --out, not both: stored answers have no traces")
    if trace and len(rows) * n > MAX_TRACES:
        raise ValueError(f"--trace holds at most {MAX_TRACES} answers, and this command would give {len(rows) * n}")

    from acfg.sampling.choosing import sampler_of
    from acfg.sampling.generation import generate_in_order
    from acfg.sampling.prompts import uses_chat
    from acfg.sampling.trace import check_replaceable, save_page

    if trace and ranks.is_lead():
        check_replaceable(trace)
    sampler = sampler_of(Settings.of(options))  # this checks the sampler before the model loads
    with open_answer_file(out) if out and ranks.is_lead() else nullcontext() as file, ranks.connect() as team:
        guidance, model = building.one_guidance(flags), building.load_model(flags)
        options, advice = building.with_authors_sampler(options, flags, model)
        uses_template = uses_chat(model, settings := Settings.of(options))
        note(f"{_describe(model, guidance, uses_template, chat)}\n{advice}".strip())
        stored, fields = 0, [readable_fields(row) if input else {} for row in rows]
        if out:
            origin = describe_origin(model, guidance, settings, team)
            stored = team.exchange(file.resume(origin, (guidance, sampler), rows, n) if file else 0)[0]
        try:
            if n * team.size == 1 and not (input or json or out) and sys.stdout.isatty():
                steps = acfg.stream(model, prompts, guidance, **batch, **options)
                result = LiveAnswer(model, prefix="" if uses_template or infill else prompts[0]).watch(steps)
                traces = [result.trace] if result and result.trace else []
            else:
                results = generate_in_order(model, prompts, fields, guidance, settings, batch, team, start=stored)
                traces = []
                for index, result in _with_progress(results, stored, len(rows) * n):
                    traces += [result.trace] if result.trace else []
                    if ranks.is_lead():
                        _write(rows[index // n], result, file, json, one_per_line=bool(input) or n > 1)
        except PromptError as error:
            failure = f"{rows[error.index].where}: {error.cause}" if input else str(error.cause)
            team.exchange(None)  # a failing rank ends the job, so wait until rank 0 has written its answers
            raise ValueError(failure) from None
    if out:
        note(f"{len(rows) * n} answers are in {out}" + (f", of which {stored} were there already" if stored else ""))
    if trace and ranks.is_lead():
        save_page(traces, trace)
        note(f"The trace is in {trace}")


def _write(row: Row, result: "acfg.Generation", file: AnswerFile | None, json: bool, one_per_line: bool) -> None:
    if file:
        file.append(row, _output_record(row, result, reserved=STAMP))
    elif json:
        print_json(_output_record(row, result))
    else:
        text = result.text.replace("\\", "\\\\").replace("\n", "\\n") if one_per_line else result.text
        print(visible(text), flush=True)


def _describe(model: "acfg.Model", guidance: object, uses_template: bool, chat_flag: bool | None) -> str:
    template = "chat template applied" if uses_template else "no chat template"
    if chat_flag is None and model.tokenizer.is_chat == uses_template:
        template += " (--no-chat overrides)" if uses_template else " (not a chat model; --chat overrides)"
    return f"{building.describe(model)}; {template}; {guidance or 'no guidance'}"


def _with_progress(results: Iterable[tuple[int, Any]], stored: int, total: int) -> Iterator[tuple[int, Any]]:
    with Progress("answers") as progress:
        progress.show(f"{stored}/{total} answers", 0)
        for index, result in results:
            progress.show(f"{index + 1}/{total} answers", (index + 1 - stored) / (total - stored))
            yield index, result


def _output_record(row: Row, result: "acfg.Generation", reserved: str | None = None) -> dict[str, Any]:
    """The input row's fields, then the result's. An input field whose name is taken is renamed `input_NAME`."""
    outputs = {"text": result.text, "ids": result.ids, "finish_reason": result.finish_reason, "passes": result.passes}
    if result.logprobs is not None:
        outputs |= {"logprobs": result.logprobs, "steps": result.steps}
    fields = {}
    for name, value in row.fields.items():
        key = name
        while key in outputs or key == reserved or (key != name and key in row.fields):
            key = f"input_{key}"
        fields[key] = value
    return fields | outputs
