"""`acfg generate`, and its output file (see docs/formats.md), in which complete lines are never changed."""

import json
import os
import sys
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from secrets import token_hex
from typing import Annotated, Any

from typer import Argument, Option

import acfg
from acfg.cli import building
from acfg.cli import options as o
from acfg.cli.terminal import LiveAnswer, json_line, note, print_json, visible
from acfg.errors import PromptError
from acfg.evals.records import revision_of
from acfg.evals.tasks.task import digest
from acfg.settings import Settings
from acfg.util import ranks
from acfg.util.fingerprint import are_unchanged, reads_of
from acfg.util.progress import Progress
from acfg.util.ranks import Ranks
from acfg.util.reading import SHEET_ENDINGS
from acfg.util.rows import Row, readable_fields, unused_columns
from acfg.util.writing import appending, check_writable, write_lock

MAX_TRACES = 64
FORMAT_VERSION = 1
STAMP = "acfg"  # the first field of each line, which records how the answer was made
LINE_START = f'{{"{STAMP}": {{"format_version": '.encode()
DIFFERENCES = {
    "model": "another model",
    "guidance": "another guidance",
    "revision": "other settings, or a version of acfg that gives different results",
    "settings": "other settings",
    "row": "another row, or a row that was edited later",
}
EDITED = "code that read a file which was edited later"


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
    from acfg.sampling.scheduler import Scheduler
    from acfg.sampling.trace import check_replaceable, save_page

    if trace and ranks.is_lead():
        check_replaceable(trace)
    sampler = sampler_of(Settings.of(options))  # this checks the sampler before the model loads
    with ExitStack() as stack:
        file, team = AnswerFile(out, stack) if out and ranks.is_lead() else None, stack.enter_context(ranks.connect())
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
                traces, scheduler, total = [], Scheduler(model, **batch), len(rows) * n
                (progress := stack.enter_context(Progress("answers"))).show(f"{stored}/{total} answers", 0)
                for index, result in generate_in_order(scheduler, (prompts, fields), guidance, settings, team, stored):
                    progress.show(f"{index + 1}/{total} answers", (index + 1 - stored) / (total - stored))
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


def _write(row: Row, result: "acfg.Generation", file: "AnswerFile | None", json: bool, one_per_line: bool) -> None:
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


def describe_origin(
    model: "acfg.Model", guidance: "acfg.Guidance | None", settings: Settings, team: Ranks
) -> dict[str, Any]:
    """Digests of everything that an answer depends on, except its input row."""
    from acfg.evals.identity import identify_guidances, identify_sampler, model_digest
    from acfg.sampling.choosing import sampler_of

    run_token = team.exchange(token_hex(16))[0]
    model_identity = model_digest(model, run_token)
    (guidance_identity,) = identify_guidances([guidance], run_token)
    # Defaults are left out, so that an option added later leaves stored digests as they are.
    defaults = asdict(Settings())
    settings = replace(settings, sampler=identify_sampler(sampler_of(settings), run_token))
    if model.tokenizer.is_named_base and settings.chat is None:  # the digest of the model does not cover its name
        settings = replace(settings, chat=False)
    if not model.block:
        settings = replace(settings, threshold_given=False)  # it affects only block diffusion models
    options = {name: value for name, value in guidance_identity["options"].items() if value is not None}
    guidance_identity |= {"options": options}
    origin = {
        "model": model_identity,
        "guidance": digest({name: value for name, value in guidance_identity.items() if value is not None}),
        "settings": digest({name: value for name, value in asdict(settings).items() if value != defaults[name]}),
        "revision": revision_of(vars(settings), guidance is not None, model.family, model.block),
    }
    if any(other != origin for other in team.exchange(origin)):
        raise ValueError("the ranks have different models, dtypes or settings: use the same on every node")
    return origin


class AnswerFile:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        """Lock and read the file. It is an error if the file is in use, or holds lines that acfg did not write."""
        if path.suffix.lower() in (*SHEET_ENDINGS, ".parquet"):
            raise ValueError(f"--out writes JSON Lines, so {path} has the wrong extension: name a .jsonl file")
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file: name one for --out")
        check_writable(path)
        resolved, in_use = path.resolve(), f"another acfg generate is writing {path}: wait for it, or name another file"
        stack.enter_context(write_lock(path, resolved.with_name(f".{resolved.name}.acfg-lock"), in_use))
        self.path, self.stack = path, stack
        self.origin: dict[str, Any] = {}
        self.code: tuple[Any, Any] = None, None  # the guidance and the sampler, which may read files
        self.stamps: list[dict[str, Any]] = []  # one for each stored answer
        self.size = 0  # bytes up to the end of the last complete answer
        self.lacks_newline = False
        if path.exists():
            with path.open("rb") as file:
                for number, line in enumerate(file, 1):
                    self._read_line(number, line)

    def _read_line(self, number: int, line: bytes) -> None:
        try:
            stamp = json.loads(line)[STAMP]
            version = stamp["format_version"]
        except (ValueError, KeyError, TypeError, RecursionError):
            is_incomplete = not line.endswith(b"\n") and LINE_START.startswith(line[: len(LINE_START)])
            if is_incomplete:  # the process was killed, or the disk was full
                return
            raise ValueError(
                f"{self.path}, line {number} was not written by acfg generate --out, so the file is not changed: "
                "name a new file"
            ) from None
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format version {version!r}, and this acfg reads version {FORMAT_VERSION}"
            )
        self.stamps.append(stamp)
        self.size += len(line)
        self.lacks_newline = not line.endswith(b"\n")

    def resume(self, origin: dict[str, Any], code: tuple[Any, Any], rows: list[Row], n: int) -> int:
        """Check that the stored answers are the first answers of this run, and return their number."""
        self.origin, self.code = origin, code
        for index, stamp in enumerate(self.stamps):
            if index >= len(rows) * n:
                raise ValueError(f"{self.path} holds more answers than the {len(rows) * n} asked for: name a new file")
            row = rows[index // n]
            expected = self._stamp(row)
            difference = next((text for name, text in DIFFERENCES.items() if stamp.get(name) != expected[name]), None)
            if difference or not are_unchanged(stamp.get("reads", {}), *code):
                raise ValueError(
                    f"{self.path}, line {index + 1} does not answer {row.where}: it comes from "
                    f"{difference or EDITED}. Name a new file, or delete that line and all later lines"
                )
        self.write = self.stack.enter_context(appending(self.path))
        os.truncate(self.path, self.size)
        self.write("\n" if self.lacks_newline else "")
        return len(self.stamps)

    def append(self, row: Row, record: dict[str, Any]) -> None:
        stamp = self._stamp(row) | ({"reads": reads} if (reads := reads_of(*self.code)) else {})
        self.write(f"{json_line({STAMP: stamp} | record)}\n")

    def _stamp(self, row: Row) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION} | self.origin | {"row": digest(row.fields)}
