"""The key that an answer is stored under: a digest of everything that the answer depends on. Keys must not change.

A key is the `digest` of one dict. None values are left out, so that adding an option does not change old keys. A sweep
has millions of keys, and most of each dict is the prompt. So this module builds the JSON text itself, and hashes the
part up to the prompt once for all guidances that share it.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any

from acfg.evals.records import GUIDANCE_KEYS, INDEPENDENT_DRAWS, Record, revision_of, to_json
from acfg.evals.tasks.task import Request, digest

Fields = tuple[str, ...]  # each is JSON text, `"name": value`, so sorting them sorts by name
LAST_HEAD_FIELD = "prompt"


def run_fields(manifest: Record, guidance: Record) -> Record:
    model = manifest["model"]
    return {key: guidance.get(key) for key in GUIDANCE_KEYS} | {
        "guidance_source": guidance.get("source"),
        "guidance_fingerprint": guidance.get("fingerprint"),
        "model": model["fingerprint"],
        "dtype": model["dtype"],
        "quantize": model.get("quantize"),
        "chat_template_kwargs": model.get("chat_template_kwargs"),
    }


def request_fields(request: Request, revision: int) -> Record:
    return {
        # Revision 2 changed only likelihoods, so other requests keep their keys from revision 1.
        "revision": 1 if revision == INDEPENDENT_DRAWS and request.kind != "likelihood" else revision,
        "draws": request.draws if revision >= INDEPENDENT_DRAWS else None,
        "input_row": request.row and digest(to_json(request.row)),
        "kind": request.kind,
        "prompt": request.prompt,
        "settings": request.settings,
        "answer": request.answer,
        "greedy": request.greedy,
        "sample": request.sample,
        "bos": request.bos,
    }


def _format_fields(fields: Mapping[str, Any]) -> tuple[Fields, Fields]:
    """The fields as JSON text, split into those that sort up to `prompt` and those that sort after it."""
    texts = {
        name: f'"{name}": {json.dumps(value, sort_keys=True)}' for name, value in fields.items() if value is not None
    }
    head = tuple(text for name, text in texts.items() if name <= LAST_HEAD_FIELD)
    return head, tuple(text for name, text in texts.items() if name > LAST_HEAD_FIELD)


class Keys:
    """Computes a request's key under each of the given guidances."""

    def __init__(self, manifest: Record, guidances: Sequence[Record]) -> None:
        self.revision, self.model = manifest["revision"], manifest["model"]
        self.are_guided = [guidance["guidance"] != "none" for guidance in guidances]
        self.fields = [_format_fields(run_fields(manifest, guidance)) for guidance in guidances]
        self.guidances = guidances
        self.endings: dict[Fields, list[bytes]] = {}  # a cache: a task's requests have few different endings

    def reads_row(self, request: Request) -> list[bool]:
        """For each guidance, whether the answer may depend on the item's row, which is then a part of its key."""
        row, is_users_sampler = request.row or {}, "@" in request.settings.get("sampler", "")
        readers = ("context", *(["negative"] if "negative_prompt" in row else []))
        return [bool(row and (is_users_sampler or g.get("source") or g["guidance"] in readers)) for g in self.guidances]

    def of(self, request: Request) -> list[str]:
        uses = self.reads_row(request)
        keys = {use: self.with_fields_of(request if use else replace(request, row=None)) for use in set(uses)}
        return [keys[use][g] for g, use in enumerate(uses)]

    def with_fields_of(self, request: Request) -> list[str]:
        if self.revision <= INDEPENDENT_DRAWS:
            return self.at(request, self.revision)
        model = self.model["family"], self.model.get("block")
        revisions = [revision_of(request.settings, is_guided, *model, self.revision) for is_guided in self.are_guided]
        keys = {revision: self.at(request, revision) for revision in set(revisions)}
        return [keys[revision][g] for g, revision in enumerate(revisions)]

    def at(self, request: Request, revision: int) -> list[str]:
        head, tail = _format_fields(request_fields(request, revision))
        if tail not in self.endings:
            self.endings[tail] = [f", {', '.join(sorted(run_tail + tail))}}}".encode() for _, run_tail in self.fields]
        beginnings, keys = {}, []
        for (run_head, _), ending in zip(self.fields, self.endings[tail], strict=True):
            if run_head not in beginnings:
                beginnings[run_head] = sha256(f"{{{', '.join(sorted(run_head + head))}".encode())
            whole = beginnings[run_head].copy()
            whole.update(ending)
            keys.append(whole.hexdigest()[:32])
        return keys
