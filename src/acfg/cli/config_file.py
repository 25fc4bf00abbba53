"""Reads the YAML file of `--config`. Its keys are the flags' Python names, and its values are parsed like flags."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from acfg.cli import options as o
from acfg.errors import check_choice, naming
from acfg.evals.spec import PER_TASK
from acfg.method.options import accepted, find
from acfg.settings import DECLARED
from acfg.util.reading import read_text

MAX_CHARACTERS = 2**20
MAX_VALUES = 100_000  # YAML aliases can expand a small file into a huge number of values
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NULLS = ("", "~", "null", "Null", "NULL")
SAMPLER_KEYS = (*DECLARED, *o.SAMPLER_LIST)
METHOD_KEYS = (*SAMPLER_KEYS, *o.GUIDANCE_GRID)
TASK_KEYS = (*PER_TASK, *METHOD_KEYS, "methods")
# `depth` is left out, because a user's class may have an argument of that name that is not a float.
USER_CLASS_KEYS = tuple(name for name in o.GUIDANCE_GRID if name not in ("guidance", "depth"))
GUIDANCE_KEYS = (*USER_CLASS_KEYS, "depth", *SAMPLER_KEYS)
NAMED = {  # the keys that list names: what may stand under a name, and what an error calls that
    "tasks": (TASK_KEYS, "setting of one task"),
    "guidance": (GUIDANCE_KEYS, "option of a guidance"),
    "methods": (METHOD_KEYS, "setting of a method"),
    "sampler": ((), "option of a sampler"),
}
# In a list of numbers a comma separates values, so one number that is written with a comma would become two.
DECIMAL_COMMA, THOUSANDS_COMMA = r"\d+,\d+", r"\d{1,3},0\d\d"
COMMA_PATTERNS = {float: DECIMAL_COMMA, int: THOUSANDS_COMMA}

Pairs = dict[str, tuple[yaml.Node, yaml.Node]]  # from a key's text to its key node and value node


class Named(NamedTuple):
    """An entry of `tasks`, `methods`, `guidance` or `sampler`."""

    name: str
    settings: dict[str, Any]


def read_config(path: Path, flags: o.Flags) -> dict[str, Any]:
    """Return the config's settings in the same form as parsed flags.

    `tasks`, `methods`, `guidance` and `sampler` are lists of `Named`. A task's None cancels the run's setting.
    """
    text = read_text(path)
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{path} is longer than {MAX_CHARACTERS:,} characters, which is too long for a config")
    try:
        root = yaml.compose(text, yaml.BaseLoader)
        if root is None:
            raise ValueError(f"{path} is empty")
        reader = _Reader(path, text, flags)
        settings = reader.settings(root, reader.top_level_keys, "setting")
        return {name: value for name, value in settings.items() if value is not None}
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        cause = getattr(error, "problem", None) or error
        if "\xa0" in text:  # common in text that was copied from a web page
            line = text.partition("\xa0")[0].count("\n") + 1
            cause = f"{cause}. Line {line} holds a no-break space"
        raise ValueError(f"{where}: this is not YAML: {cause}") from None


class _Reader:
    """Reads YAML nodes, because they have line numbers and keep `no`, `1e3` and `0123` as they were written."""

    def __init__(self, path: Path, source: str, flags: o.Flags) -> None:
        self.path, self.source, self.flags, self.values_read = path, source, flags, 0
        self.top_level_keys = [*(name for name in flags if name != "config"), "methods"]

    def place_of(self, node: yaml.Node) -> str:
        return f"{self.path}, line {node.start_mark.line + 1}"

    def error_at(self, node: yaml.Node, cause: object) -> ValueError:
        return ValueError(f"{self.place_of(node)}: {cause}")

    def check_commas(self, name: str, node: yaml.Node, pattern: str) -> None:
        """Refuse a number written with a comma. This needs the source text: YAML splits `[0,5, 1,5]` into four."""
        written = re.sub(r"#.*", "", self.source[node.start_mark.index : node.end_mark.index])
        if isinstance(node, yaml.SequenceNode) and re.fullmatch(r"\[[\d,]*\]", written):
            return  # such as [1,2], a usual way to write a list
        if match := re.search(rf"(?<![\w.,]){pattern}(?![\w.]|,\d)", written):
            number = match[0].replace(",", "." if pattern == DECIMAL_COMMA else "")
            listed = match[0].replace(",", ", ")
            raise self.error_at(node, f"{match[0]} in {name} may be one number or two: write {number} or [{listed}]")

    def settings(
        self, node: yaml.Node, allowed: Sequence[str], noun: str, allow_options: bool = False
    ) -> dict[str, Any]:
        """Parse a mapping of settings. With `allow_options`, unknown keys are options of a user's class or sampler."""
        settings: dict[str, Any] = {}
        options = []
        for written, (key, value) in self.pairs(node).items():
            name = written.strip().lower().lstrip("-").replace("-", "_")
            if name not in allowed and allow_options:
                options.append(self.option(written, value))
                continue
            with naming(self.place_of(key)):
                check_choice(noun, name, allowed)
            if name in settings:
                raise self.error_at(key, f"{name} is given twice")
            if _is_null(value) and name in o.GUIDANCE_GRID and allowed is not self.top_level_keys:
                raise self.error_at(key, f"{name} has no value")
            settings[name] = None if _is_null(value) else self.value(name, value)
            may_be_empty = name == "stop" or (allowed is TASK_KEYS and name in ("guidance", "methods"))
            if settings[name] == [] and not may_be_empty:
                raise self.error_at(key, f"{name} is an empty list")
        if options:
            settings["option"] = (settings.get("option") or {}) | dict(options)
        return settings

    def pairs(self, node: yaml.Node) -> Pairs:
        if not isinstance(node, yaml.MappingNode):
            raise self.error_at(node, "settings must be lines of the form `name: value`, with a space after the colon")
        merged: Pairs = {}
        own: Pairs = {}
        for key, value in node.value:
            if (name := self.text(key, "a key")) == "<<":  # YAML's merge key
                for other in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    merged |= self.pairs(other)
            elif name in own:
                raise self.error_at(key, f"{name} is given twice")
            else:
                own[name] = key, value
        return merged | own

    def value(self, name: str, node: yaml.Node) -> Any:
        if name in NAMED:
            return self.named(node, *NAMED[name])
        if name in ("option", "sampler_option") and isinstance(node, yaml.MappingNode):
            return dict(self.option(key, value) for key, (_, value) in self.pairs(node).items())
        if name in ("chat_template_kwargs", "json_schema") and isinstance(node, yaml.MappingNode):
            return json.dumps(self.data(node))
        if name == "instruction" and isinstance(node, yaml.MappingNode):
            return [f"{key}={self.text(value, key)}" for key, (_, value) in self.pairs(node).items()]
        flag = self.flags[name]
        if (kind := flag.kind) is list or flag.is_list:
            if pattern := DECIMAL_COMMA if name == "option" else COMMA_PATTERNS.get(kind):
                self.check_commas(name, node, pattern)
            texts = self.texts(node, name)
            with naming(self.place_of(node)):
                return o.parse(name, flag, texts) if texts else []
        # A list of strings needs quotes around each, because `suffix: [END]` probably means the text "[END]".
        is_list = name in DECLARED and isinstance(node, yaml.SequenceNode)
        if is_list and (kind is bool or all(getattr(part, "style", None) for part in node.value)):
            return [self.value(name, part) for part in node.value]
        text = self.text(node, name)
        if name == "json_schema":
            with naming(self.place_of(node)):
                return o.parse(name, flag, text)
        try:
            return BOOLEANS[text.lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
            raise self.error_at(node, f"{name} must be {wanted}, not {text!r:.80}") from None

    def named(self, node: yaml.Node, allowed: Sequence[str], noun: str) -> list[Named]:
        """Parse comma-separated names, a mapping from names to their settings, or a list of either."""
        if isinstance(node, yaml.SequenceNode):
            return [each for part in node.value for each in self.named(part, allowed, noun)]
        if isinstance(node, yaml.ScalarNode):
            return [Named(name.strip(), {}) for name in self.text(node, "a name").split(",") if name.strip()]
        entries = []
        for name, (key, value) in self.pairs(node).items():
            if name in allowed and isinstance(value, yaml.ScalarNode | yaml.SequenceNode) and not _is_null(value):
                raise self.error_at(key, f"{name} must be indented under the name that it belongs to")
            is_class = allowed is GUIDANCE_KEYS and ":" in name
            keys = self.keys_of_class(name, value) if is_class else allowed
            allow_options = is_class or not allowed  # a sampler has no fixed keys
            entries.append(Named(name, {} if _is_null(value) else self.settings(value, keys, noun, allow_options)))
        return entries

    def keys_of_class(self, reference: str, node: yaml.Node) -> Sequence[str]:
        """The settings allowed under a user's guidance class.

        A name such as `temperature` is an argument of the class if the class takes it, and otherwise a sampler setting.
        """
        written = {} if _is_null(node) else self.pairs(node)
        if shared := [name for name in SAMPLER_KEYS if name in written or name.replace("_", "-") in written]:
            with suppress(ValueError):  # a failed import is reported later, if the run uses this class
                return (*USER_CLASS_KEYS, *(name for name in shared if name not in accepted(find(reference))))
        return USER_CLASS_KEYS

    def option(self, name: str, node: yaml.Node) -> tuple[str, list[Any]]:
        """The Python name and the values of an option of a user's class or of a sampler."""
        if (values := self.data(node)) == []:
            raise self.error_at(node, f"{name} is an empty list")
        self.check_commas(name, node, DECIMAL_COMMA)
        return name.strip().replace("-", "_"), values if isinstance(values, list) else [values]

    def data(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return list(map(self.data, node.value))
        if isinstance(node, yaml.MappingNode):
            return {name: self.data(value) for name, (_, value) in self.pairs(node).items()}
        text = self.text(node, "an option")
        return text if getattr(node, "style", None) else o.parse_word(text)  # a quoted value stays a string

    def texts(self, node: yaml.Node, name: str) -> list[str]:
        if isinstance(node, yaml.SequenceNode):
            return [text for part in node.value for text in self.texts(part, name)]
        if _is_null(node) and name != "stop" and name in o.NULLABLE:
            return ["none"]
        return [self.text(node, name)]

    def text(self, node: yaml.Node, name: str) -> str:
        self.values_read += 1
        if self.values_read > MAX_VALUES:
            raise ValueError(f"{self.path} holds more than {MAX_VALUES:,} values")
        if not isinstance(node, yaml.ScalarNode):
            raise self.error_at(node, f"{name} takes one value. If this is text, put it in quotes")
        return node.value


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value in NULLS
