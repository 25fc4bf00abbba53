"""Writes python.md from the public names' signatures and docstrings. A test holds the page to it."""

import ast
import inspect
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from textwrap import dedent
from typing import Any

import acfg
import acfg.harness

PAGE = Path(__file__).with_name("python.md")
HEAD = """# Python reference

These are all the public names. The page is built from their docstrings, by `python docs/build_reference.py`.
`**settings` and `**sampler` are [the sampler's settings](generation.md#settings)."""
SECTIONS = {
    "Models": "load wrap Model",
    "Guidances": "Adaptive Static RandomRemask ShortContext Shallow NegativePrompt Context WeakModel Guidance View "
    "Weak guided_logits",
    "Generation": "generate stream Generation Step Trace TraceStep Choice",
    "Samplers": "Canvas Request Prediction Block samplers.default samplers.remdm samplers.smc samplers.speculative",
    "Likelihood": "loglikelihood rolling_loglikelihood Likelihood",
    "Evaluation": "evaluate Method open_run Run compare Report",
    "lm-evaluation-harness": "harness.DiffusionLM harness.load_tasks",
}
MADE_BY_USERS = ("Guidance", "Method", "DiffusionLM")  # other classes with a constructor come from a function


def signature(name: str, function: ast.FunctionDef) -> str:
    arguments = function.args
    arguments.args = [each for each in arguments.args if each.arg != "self"]
    for each in filter(None, (*arguments.args, *arguments.kwonlyargs, arguments.vararg, arguments.kwarg)):
        each.annotation = None
    returned = "" if function.name == "__init__" else f" -> {ast.unparse(function.returns).strip(chr(39))}"
    return f"{name}({ast.unparse(arguments)}){returned}"


def with_constants(text: str, value: Any) -> str:
    """Defaults as their values, and not as the private names that hold them."""
    namespace = vars(inspect.getmodule(value))
    for name in sorted((name for name in namespace if name.isupper()), key=len, reverse=True):
        shown = "Adaptive()" if namespace[name] == acfg.Adaptive() else repr(namespace[name])
        text = text.replace(f"={name}", f"={shown}").replace(f"= {name}", f"= {shown}")
    return text


def entry(name: str) -> Iterator[str]:
    value = attrgetter(name)(acfg)
    source = dedent(inspect.getsource(value))
    (node,) = ast.parse(source).body
    yield f"### `acfg.{name}`"
    if isinstance(node, ast.FunctionDef):
        yield f"`{with_constants(signature(node.name, node), value)}`"
        yield ast.get_docstring(node)
        return
    methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
    if value.__module__ == "acfg.method.builtin":
        shown = [each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()]
        yield f"`{node.name}{inspect.Signature(shown)}`"
    elif node.name in MADE_BY_USERS:
        (constructor,) = (each for each in methods if each.name == "__init__")
        yield f"`{with_constants(signature(node.name, constructor), value)}`"
    yield ast.get_docstring(node)
    members = []
    for field in (each for each in node.body if isinstance(each, ast.AnnAssign)):
        if value.__module__ != "acfg.method.builtin" and not field.target.id.startswith("_"):
            comment = source.splitlines()[field.end_lineno - 1].partition("  # ")[2]
            kind = ast.unparse(field.annotation).strip("'")
            members.append(f"- `{field.target.id}: {kind}` {comment}".rstrip())
    for method in (each for each in methods if ast.get_docstring(each) and not each.name.startswith("_")):
        shown = method.name if method.decorator_list and len(method.args.args) == 1 else signature(method.name, method)
        members.append(f"- `{shown}` {' '.join(ast.get_docstring(method).split())}")
    if members:
        yield "\n".join(members)


def page() -> str:
    parts = [HEAD]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *(part for name in names.split() for part in entry(name))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
