"""Reads `--config`: YAML whose keys are the flags' Python names, and whose values are read as the flags' are."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from acfg.cli import options as o
from acfg.cli.guidance import GRID, NULLABLE, NUMBERS, parsed_word
from acfg.cli.samplers import SAMPLER_LIST
from acfg.cli.sweeps import KINDS, LISTS
from acfg.evals.tasks.options import PER_TASK
from acfg.method.options import accepted, find
from acfg.settings import PLAIN_KEYWORDS
from acfg.util.checks import check_choice
from acfg.util.logs import log
from acfg.util.reading import read_text

MAX_CHARACTERS = 2**20
MAX_VALUES = 100_000  # with aliases, a small file can stand for any number
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NULLS = ("", "~", "null", "Null", "NULL")
OF_THE_SAMPLER = (*PLAIN_KEYWORDS, *SAMPLER_LIST)
OF_A_TASK = (*PER_TASK, *OF_THE_SAMPLER, *GRID)
OF_A_CLASS = tuple(name for name in GRID if name not in ("guidance", "depth"))  # its own depth need not be a float
OF_A_GUIDANCE = (*OF_A_CLASS, "depth", *OF_THE_SAMPLER)
# In these settings a comma separates values, so one number that is written with a comma would become two.
DECIMAL_COMMA, THOUSANDS_COMMA = r"\d+,\d+", r"\d{1,3},0\d\d"
COMMAS = {
    name: DECIMAL_COMMA if kind is float else THOUSANDS_COMMA
    for name, kind in (NUMBERS | KINDS).items()
    if kind in (int, float)
}
COMMAS |= {"seeds": THOUSANDS_COMMA, "option": DECIMAL_COMMA}

Pairs = dict[str, tuple[yaml.Node, yaml.Node]]  # by its text, a key and its value


class Named(NamedTuple):
    """An entry of `tasks`, `guidance` or `sampler`."""

    name: str
    settings: dict[str, Any]


def read_config(path: Path, flags: o.Flags) -> dict[str, Any]:
    """Each value is what its flag would give, but those of `tasks`, `guidance` and `sampler` are lists of `Named`.

    Under a task, None undoes the run's setting.
    """
    text = read_text(path)
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{path} is longer than {MAX_CHARACTERS:,} characters, so it is no config")
    try:
        root = yaml.compose(text, yaml.BaseLoader)
        if root is None:
            raise ValueError(f"{path} is empty")
        reader = _Reader(path, text, flags)
        settings = reader.settings(root, reader.at_top, "setting")
        return {name: value for name, value in settings.items() if value is not None}
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        cause = getattr(error, "problem", None) or error
        if "\xa0" in text:  # as text that was copied from a web page may
            line = text.partition("\xa0")[0].count("\n") + 1
            cause = f"{cause}. Line {line} holds a no-break space"
        raise ValueError(f"{where}: this is not YAML: {cause}") from None


class _Reader:
    """Works on YAML's nodes, which know their lines, and keep `no`, `1e3` and `0123` as they were written."""

    def __init__(self, path: Path, source: str, flags: o.Flags) -> None:
        self.path, self.source, self.flags, self.values_read = path, source, flags, 0
        self.at_top = [name for name in flags if name != "config"]

    def fault(self, node: yaml.Node, cause: object) -> ValueError:
        return ValueError(f"{self.path}, line {node.start_mark.line + 1}: {cause}")

    def warn_of_comma(self, name: str, node: yaml.Node, pattern: str) -> None:
        """It reads the text as written, since YAML has already split `[0,5, 1,5]` into four values."""
        written = re.sub(r"#.*", "", self.source[node.start_mark.index : node.end_mark.index])
        if isinstance(node, yaml.SequenceNode) and re.fullmatch(r"\[[\d,]*\]", written):
            return  # such as [1,2], a usual way to write a list
        if found := re.search(rf"(?<![\w.,]){pattern}(?![\w.]|,\d)", written):
            number = found[0].replace(",", "." if pattern == DECIMAL_COMMA else "")
            cause = f"{found[0]} in {name} is not read as one number. If one is meant, write {number}"
            log.warning("%s", self.fault(node, cause))

    def settings(self, node: yaml.Node, allowed: Sequence[str], noun: str, is_open: bool = False) -> dict[str, Any]:
        """With `is_open`, any other key is an option of a user's class or of a sampler."""
        found: dict[str, Any] = {}
        options = []
        for written, (key, value) in self.pairs(node).items():
            name = written.strip().lower().lstrip("-").replace("-", "_")
            if name not in allowed and is_open:
                options.append(self.option(written, value))
                continue
            try:
                check_choice(noun, name, allowed)
            except ValueError as error:
                raise self.fault(key, error) from None
            if name in found:
                raise self.fault(key, f"{name} is given twice")
            if _is_null(value) and name in GRID and allowed is not self.at_top:
                raise self.fault(key, f"{name} has no value")
            found[name] = None if _is_null(value) else self.value(name, value)
            if found[name] == [] and name != "stop":
                raise self.fault(key, f"{name} is an empty list")
        if options:
            found["option"] = [*(found.get("option") or ()), *options]
        return found

    def pairs(self, node: yaml.Node) -> Pairs:
        if not isinstance(node, yaml.MappingNode):
            raise self.fault(node, "settings must be lines of the form `name: value`, with a space after the colon")
        merged: Pairs = {}
        own: Pairs = {}
        for key, value in node.value:
            if (name := self.text(key, "a key")) == "<<":  # YAML's way to take in another mapping's keys
                for other in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    merged |= self.pairs(other)
            elif name in own:
                raise self.fault(key, f"{name} is given twice")
            else:
                own[name] = key, value
        return merged | own

    def value(self, name: str, node: yaml.Node) -> Any:
        if name == "tasks":
            return self.named(node, OF_A_TASK, "setting of one task")
        if name == "guidance":
            return self.named(node, OF_A_GUIDANCE, "option of a guidance")
        if name == "sampler":
            return self.named(node, (), "option of a sampler")
        if name in ("option", "sampler_option") and isinstance(node, yaml.MappingNode):
            return [self.option(key, value) for key, (_, value) in self.pairs(node).items()]
        if name == "chat_template_kwargs" and isinstance(node, yaml.MappingNode):
            return json.dumps(self.data(node))
        if name == "instruction" and isinstance(node, yaml.MappingNode):
            return [f"{key}={self.text(value, key)}" for key, (_, value) in self.pairs(node).items()]
        if name in COMMAS:
            self.warn_of_comma(name, node, COMMAS[name])
        kind = o.kind_of(self.flags[name])
        if kind == list[str]:
            return self.texts(node, name)
        # `suffix: [END]` is more likely a text that lacks its quotes than a list.
        is_listed = name in KINDS and isinstance(node, yaml.SequenceNode)
        if is_listed and (kind is bool or all(getattr(part, "style", None) for part in node.value)):
            return [self.value(name, part) for part in node.value]
        text = self.text(node, name)
        try:
            return TRUTHS[text.lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
            raise self.fault(node, f"{name} must be {wanted}, not {text!r:.80}") from None

    def named(self, node: yaml.Node, allowed: Sequence[str], noun: str) -> list[Named]:
        """Names with commas between them, a mapping from names to their settings, or a list of either."""
        if isinstance(node, yaml.SequenceNode):
            return [each for part in node.value for each in self.named(part, allowed, noun)]
        if isinstance(node, yaml.ScalarNode):
            return [Named(name.strip(), {}) for name in self.text(node, "a name").split(",") if name.strip()]
        found = []
        for name, (key, value) in self.pairs(node).items():
            if name in allowed and isinstance(value, yaml.ScalarNode | yaml.SequenceNode) and not _is_null(value):
                raise self.fault(key, f"{name} must be indented under the name that it belongs to")
            is_class = allowed is OF_A_GUIDANCE and ":" in name
            keys, is_open = self.keys_of_class(name, value) if is_class else allowed, is_class or not allowed
            found.append(Named(name, {} if _is_null(value) else self.settings(value, keys, noun, is_open)))
        return found

    def keys_of_class(self, reference: str, node: yaml.Node) -> Sequence[str]:
        """A name such as `temperature` is the class's argument if it has one, and otherwise the sampler's setting."""
        written = {} if _is_null(node) else self.pairs(node)
        if shared := [name for name in OF_THE_SAMPLER if name in written or name.replace("_", "-") in written]:
            with suppress(ValueError):  # if the run needs that class, it will say why it cannot be found
                return (*OF_A_CLASS, *(name for name in shared if name not in accepted(find(reference))))
        return OF_A_CLASS

    def option(self, name: str, node: yaml.Node) -> str:
        """As `--option` would spell it."""
        values = self.data(node)
        self.warn_of_comma(name, node, DECIMAL_COMMA)
        return f"{name}={json.dumps(values if isinstance(values, list) else [values])[1:-1]}"

    def data(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return list(map(self.data, node.value))
        if isinstance(node, yaml.MappingNode):
            return {name: self.data(value) for name, (_, value) in self.pairs(node).items()}
        text = self.text(node, "an option")
        return text if getattr(node, "style", None) else parsed_word(text)  # what is quoted stays text

    def texts(self, node: yaml.Node, name: str) -> list[str]:
        if isinstance(node, yaml.SequenceNode):
            return [text for part in node.value for text in self.texts(part, name)]
        if _is_null(node) and (name in LISTS or name in NULLABLE):
            return ["none"]
        return [self.text(node, name)]

    def text(self, node: yaml.Node, name: str) -> str:
        self.values_read += 1
        if self.values_read > MAX_VALUES:
            raise ValueError(f"{self.path} holds more than {MAX_VALUES:,} values")
        if not isinstance(node, yaml.ScalarNode):
            raise self.fault(node, f"{name} takes one value. If this is text, put it in quotes")
        return node.value


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value in NULLS
