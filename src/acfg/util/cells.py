"""Interprets the cells of a user's table. In a CSV file, lists are text, as JSON, pandas or NumPy prints them."""

import ast
import json
import re
from typing import Any

from acfg.util.rows import Row, matching_names

STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
# Matches the end of a value and the space after it, which is NumPy's separator. Strings match whole, to skip them.
VALUE_AND_GAP = re.compile(rf"""({STRING}|[\d.\]}})])(\s+(?=['"\d\[{{-]))?""")


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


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
    """The name of the field with the row's prompt: `prompt`, or `messages` if `prompt` is missing or empty."""
    messages = [name for name in matching_names(row.fields, "messages") if not is_blank(row.fields[name])]
    if messages and is_blank(row.fields.get("prompt")):
        return messages[0]
    return "prompt"


def prompt_of(row: Row) -> Any:
    """The row's prompt: text, token ids or chat messages."""
    name = prompt_field(row)
    value = row.fields.get(name)
    if value is None:
        raise ValueError(f"{row.where}: the prompt is missing")
    if "role" in str(value) and is_conversation(messages := parse_cell(value)):
        return messages
    if name != "prompt":
        raise ValueError(f"{row.where}: {name} must be a list, each with a role and content, not {value!r:.80}")
    return value


def is_empty_prompt(prompt: Any) -> bool:
    """Whether the prompt is empty, apart from a system message."""
    if is_conversation(prompt):
        return all(is_blank(message.get("content")) for message in prompt if message["role"] != "system")
    return is_blank(prompt) or prompt == []
