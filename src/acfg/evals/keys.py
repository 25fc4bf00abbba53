"""The key that an answer is stored under: a digest of everything that it depends on. The keys are released.

A key is `digest` of one dict, without what is None, so that later options leave keys as they are. A sweep has millions
of keys, and most of each dict is its prompt. So the dict's JSON is put together here, and hashed up to the prompt once.
"""

import json
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from acfg.evals.records import GUIDANCE_KEYS, Record
from acfg.evals.revisions import OWN_DRAWS, revision_of
from acfg.evals.tasks.task import Request
from acfg.scoring.draws import is_enumerated

Fields = tuple[str, ...]  # each as JSON's `"name": value`. Sorted, they are in the order of their names
LAST_SHARED = "prompt"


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
        "revision": 1 if revision == OWN_DRAWS and request.kind != "likelihood" else revision,  # the last to change it
        "draws": request.draws if revision >= OWN_DRAWS else None,
        "kind": request.kind,
        "prompt": request.prompt,
        "settings": request.settings,
        "answer": request.answer,
        "greedy": request.greedy,
        "sample": request.sample,
        "bos": request.bos,
    }


def _spelled(fields: Mapping[str, Any]) -> tuple[Fields, Fields]:
    """Those up to the prompt, and those after it."""
    texts = {
        name: f'"{name}": {json.dumps(value, sort_keys=True)}' for name, value in fields.items() if value is not None
    }
    head = tuple(text for name, text in texts.items() if name <= LAST_SHARED)
    return head, tuple(text for name, text in texts.items() if name > LAST_SHARED)


class Keys:
    """For a request, a key under each of these guidances."""

    def __init__(self, manifest: Record, guidances: Sequence[Record]) -> None:
        self.revision, self.model = manifest["revision"], manifest["model"]
        self.are_guided = [guidance["guidance"] != "none" for guidance in guidances]
        self.fields = [_spelled(run_fields(manifest, guidance)) for guidance in guidances]
        self.endings: dict[Fields, list[bytes]] = {}  # a task's requests have few different ones

    def of(self, request: Request) -> list[str]:
        if self.revision <= OWN_DRAWS:
            return self._at(request, self.revision)
        model = self.model["family"], self.model.get("block")
        revisions = [revision_of(request.settings, is_guided, *model) for is_guided in self.are_guided]
        keys = {revision: self._at(request, revision) for revision in set(revisions)}
        return [keys[revision][g] for g, revision in enumerate(revisions)]

    def _at(self, request: Request, revision: int) -> list[str]:
        head, tail = _spelled(request_fields(request, revision))
        if tail not in self.endings:
            self.endings[tail] = [f", {', '.join(sorted(own + tail))}}}".encode() for _, own in self.fields]
        beginnings, keys = {}, []
        for (own, _), ending in zip(self.fields, self.endings[tail], strict=True):
            if own not in beginnings:
                beginnings[own] = sha256(f"{{{', '.join(sorted(own + head))}".encode())
            whole = beginnings[own].copy()
            whole.update(ending)
            keys.append(whole.hexdigest()[:32])
        return keys

    def find(self, stored: Mapping[str, Record], request: Request) -> list[str]:
        """As `of`, but with the key of an answer from revision 1 where the correction since has left that right."""
        keys = self.of(request)
        if self.revision < OWN_DRAWS or request.kind != "likelihood" or all(key in stored for key in keys):
            return keys
        for g, older in enumerate(self._at(request, revision=1)):
            if (
                keys[g] not in stored
                and older in stored
                and is_enumerated(stored[older]["tokens"], request.settings["samples"])
            ):
                keys[g] = older
        return keys
