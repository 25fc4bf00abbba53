"""Lossless speculative sampling, after FreeDave (Wu and Zhang, arXiv 2510.00294)."""

from acfg.sampling.canvas import Canvas, Request
from acfg.sampling.prediction import Prediction
from acfg.sampling.samplers.default import Loop, default


def speculative(x: Canvas, depth: int = 4) -> Loop:
    """Write the default sampler's tokens in fewer steps, each of which runs up to `depth` sequences. Greedy only.

    Each step also predicts drafts of the next steps. If the default sampler then reaches one of those drafts, its
    prediction is already known, and no forward pass is needed.
    """
    loop, p, known = default(x), None, dict[object, Prediction]()
    while True:
        before = len(x.masks)
        try:
            request = loop.send(p)
        except StopIteration:
            return x
        if _key(request) not in known:
            count = 1 if x.settings.is_parallel else before - len(x.masks)
            requests = [request, *_drafts(x, request, p, count, depth - 1)] if p else [request]
            known = dict(zip(map(_key, requests), (yield requests), strict=True))
        p = known[_key(request)]


def _drafts(x: Canvas, request: Request, p: Prediction, count: int, max_drafts: int) -> list[Request]:
    """Each draft fills `count` more masks, with the best candidates of the last prediction."""
    requests, draft = [], x
    for _ in range(max_drafts):
        draft = draft.fork()
        chosen = p.choose(count, among=draft.masks_in(request.positions))
        draft.write(p.positions[chosen], p.tokens[chosen])
        masks = draft.masks_in(request.positions)
        if not len(chosen) or not len(masks) or draft.is_finished:
            break
        requests.append(draft.predict(masks if x.settings.edit_threshold is None else request.positions))
    return requests


def _key(request: Request) -> object:
    return tuple(request.ids.tolist()), tuple(request.positions.tolist())
