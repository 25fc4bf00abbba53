"""Interprets the cells of a user's table. In a CSV file, lists are text, as JSON, pandas or NumPy prints them."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from acfg.util.rows import Row, matching_names

STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
# Matches the end of a value and the space after it, which is NumPy's separator. Strings match whole, to skip them.
VALUE_AND_GAP = re.compile(rf"""({STRING}|[\d.\]}})])(\s+(?=['"\d\[{{-]))?""")


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def without_point_zero(text: str) -> str:
    """Turn "2.0" into "2". pandas writes whole numbers that way if their column has an empty cell."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def parse_list_or_object(row: Row, name: str) -> Any:
    """Parse a field that must hold a list or an object."""
    value = parse_cell(row.fields[name])
    if not isinstance(value, list | dict):
        raise ValueError(f'{row.where}: {name} must be JSON, such as ["a", "b"], not {row.fields[name]!r:.80}')
    return value


def parse_cell(value: Any) -> Any:
    """Parse a text that holds a list or an object. Any other value is returned unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{", "(")):
        return value
    for read in (json.loads, _python_literal):
        try:
            found = read(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(found, list | dict):
            return found
    return value


def _python_literal(text: str) -> Any:
    # Without the commas, Python would join NumPy's ['Rome' 'Roma'] into one string.
    text = VALUE_AND_GAP.sub(lambda match: match[1] + ("," if match[2] else ""), text.strip())
    tree = _WithoutNumpy().visit(ast.parse(text, mode="eval"))
    return json.loads(json.dumps(ast.literal_eval(tree)))  # refuses sets, and the ... of a shortened array


class _WithoutNumpy(ast.NodeTransformer):
    """Removes NumPy's wrappers: array([1], dtype=int32) becomes [1], and np.str_('a') becomes 'a'."""

    def visit_Call(self, node: ast.Call) -> Any:
        if node.args and re.fullmatch(r"array|np\.\w+", ast.unparse(node.func)):
            return self.visit(node.args[0])
        return node


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) and "role" in x for x in value)


def prompt_field(row: Row) -> str:
    """The name of the field with the row's prompt: the first of `prompt`, `messages` and `question` that is filled."""
    names = (name for kind in ("prompt", "messages", "question") for name in matching_names(row.fields, kind))
    return next((name for name in names if not is_blank(row.fields[name])), "prompt")


def readable_fields(row: Row) -> dict[str, Any]:
    """The row as a guidance or a sampler sees it: without its answer, and with a cell's list or messages parsed."""
    fields = {}
    for name, value in row.fields.items():
        plain = re.sub(r"[\s-]", "_", name.strip().lower())
        if plain in ("context", "negative_prompt"):
            parsed = parse_cell(value)
            is_texts = plain == "context" and isinstance(parsed, list) and all(isinstance(x, str) for x in parsed)
            fields[plain] = parsed if is_texts or is_conversation(parsed) else value
        elif plain != "answer":
            fields[name] = value
    return fields


def passages_of(fields: Mapping[str, Any]) -> list[str]:
    context = fields.get("context")
    return [str(each) for each in (context if isinstance(context, list) else [context]) if not is_blank(each)]


def is_shown(text: str, prompt: Any) -> bool:
    texts = [message.get("content") for message in prompt] if is_conversation(prompt) else [prompt]
    return any(isinstance(each, str) and text in each for each in texts)


def question_prompt(row: Row, question: str) -> str:
    return "\n\n".join([*passages_of(readable_fields(row)), f"Question: {question}\nAnswer:"])


def unseen_fields(row: Row, prompt: Any) -> list[str]:
    """The names of the fields that neither the model nor a built-in guidance reads."""
    fields = readable_fields(row)
    used = [prompt_field(row), *(["context"] if all(is_shown(text, prompt) for text in passages_of(fields)) else [])]
    return [name for name in fields if name not in (*used, "negative_prompt")]


def prompt_of(row: Row) -> Any:
    """The row's prompt: text, token ids or chat messages."""
    name = prompt_field(row)
    value = row.fields.get(name)
    if value is None:
        raise ValueError(f"{row.where}: the prompt is missing")
    if "role" in str(value) and is_conversation(messages := parse_cell(value)):
        return messages
    if matching_names([name], "question"):
        return question_prompt(row, value)
    if not matching_names([name], "prompt"):
        raise ValueError(f"{row.where}: {name} must be a list, each with a role and content, not {value!r:.80}")
    return value


def is_empty_prompt(prompt: Any) -> bool:
    """Whether the prompt is empty, apart from a system message."""
    if is_conversation(prompt):
        return all(is_blank(message.get("content")) for message in prompt if message["role"] != "system")
    return is_blank(prompt)
