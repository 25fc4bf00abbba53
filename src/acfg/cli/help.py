"""The layout of `--help`: the main flags first, the others in groups, and examples at the end."""

from typing import Any

from typer.core import TyperCommand

from acfg.cli import options as o
from acfg.settings import DECLARED

MAIN_FLAGS = {
    "generate": "model guidance scale rho length speed input out",
    "chat": "model guidance scale length speed system",
    "score": "model guidance scale rho samples json",
    "eval": "model tasks guidance scale rho limit out config dry_run",
    "check": "model dtype compile quantize json",
    "speed": "model input guidance tolerance",
    "serve": "model guidance scale length speed host port api_key ignore_tools",
}
GROUPS = {
    "Input and output": "input out json logprobs trace infill chat system n",
    "Tasks": "data_dir include_path shots samples seeds preset instruction metric judge allow_unsafe_code",
    "Measuring": "limit rounds",
    "Tuning": "tune tune_first tune_only tune_random tune_sampler",
    "Server": "name max_tokens max_prompt_tokens max_body_bytes max_queue drain_seconds log_requests "
    "parse_special_tokens",
    "Guidance": " ".join(o.ONE_GUIDANCE),
    "Sampler": "sampler sampler_option authors_sampler",
    "Sampling": "seed",
}
for name, declared in DECLARED.items():
    GROUPS[declared.group] = f"{GROUPS.get(declared.group, '')} {name}"
GROUPS |= {"Loading": " ".join(o.MODEL), "Batches": " ".join(o.BATCH)}
# The placeholder for a flag's value, unless it is a shared flag for a number or a path. The others get NAME.
METAVARS = {"chat_template_kwargs": "JSON", "interval": "START,END", "tune": "X", "tolerance": "X"}
METAVARS |= dict.fromkeys(("system", "stop", "suffix", "negative_prompt", "api_key"), "TEXT")
METAVARS |= dict.fromkeys(("n", "limit", "samples", "rounds", "port", "drain_seconds"), "N")
METAVARS |= dict.fromkeys(("input", "out", "trace", "data_dir"), "PATH")
METAVARS |= dict.fromkeys(("option", "instruction", "sampler_option"), "NAME=VALUE")
LLADA = "--model GSAI-ML/LLaDA-8B-Instruct"
EXAMPLES = {
    "generate": [
        'acfg generate "The history of the city begins"',
        f'acfg generate "Explain tides." {LLADA} --scale 1 --speed careful',
        "acfg generate --input prompts.csv --out answers.jsonl --guidance none",
    ],
    "chat": [f'acfg chat {LLADA} --speed careful --system "Answer briefly."'],
    "score": ['acfg score "The capital of France is" " Paris" " Lyon"'],
    "eval": [
        "acfg eval --tasks piqa --guidance none,static,adaptive --limit 200 --out runs/piqa",
        "acfg eval --tasks mine.csv --guidance none,adaptive --scale 0.5,1,2 --rho 0.3,0.7 --dry-run",
        "acfg eval --config study.yaml --out runs/study",
    ],
    "grade": ["acfg grade runs/piqa"],
    "config": ["acfg config runs/piqa > again.yaml"],
    "report": ["acfg report runs/piqa", "acfg report runs/base runs/tuned --format latex"],
    "check": [f"acfg check {LLADA}", f"acfg check {LLADA} --compile --quantize w8a8 --json"],
    "speed": [f"acfg speed {LLADA} --input prompts.csv"],
    "serve": [f"acfg serve {LLADA} --speed careful --max-tokens 512 --ignore-tools"],
}


class GroupedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters: dict[Any, Any] = {parameter.name: parameter for parameter in self.get_params(ctx)}
        if arguments := [each for each in parameters.values() if each.param_type_name == "argument"]:
            with formatter.section("Arguments"):
                formatter.write_dl([(each.name.upper(), each.get_help_record(ctx)[1]) for each in arguments])
        options = {name: each for name, each in parameters.items() if each not in arguments}
        for name, option in options.items():
            option.metavar = option.metavar or METAVARS.get(name, "NAME")
        groups = {"Options": " ".join(options)}
        if self.name in MAIN_FLAGS:
            groups = {"Main options": MAIN_FLAGS[self.name], **GROUPS, "Other": " ".join(options)}
        for title, names in groups.items():
            records = [options.pop(name).get_help_record(ctx) for name in names.split() if name in options]
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for line in EXAMPLES[ctx.command.name]:
                formatter.write(f"  {line}\n")  # not wrapped, so that it can be copied
