"""Attention over a ragged batch. A kernel is prepared once on the host, and every layer calls it.

The queries [T, H, h] of all sequences are concatenated. Keys and values [S, G, h] are either concatenated in the
same way, or are a KV cache pool. `Spans` says which rows belong to each sequence.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from acfg.models.network import operators
from acfg.models.network.linear import onednn_product, prefers_onednn
from acfg.util.batching import bucket, join, upload

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]  # -> [T, H * h]
MASKED_QUERY_CHUNK = 128  # masked attention runs in chunks of queries, and skips the keys that a chunk cannot see
PRODUCT_QUERY_CHUNK = 256
LONG_KEYS = 2**16  # keys times the head size. Below this, one fused call is faster than a few for each head


@dataclass
class Spans:
    queries: list[Tensor]  # each sequence's query positions, on the host
    keys: list[range]  # each sequence's key rows, for its positions 0, 1, ...
    bucketed: bool = False  # whether shapes are rounded up, T included
    stops: list[Tensor] | None = None  # block attention: how many keys each query sees. Never used with a window

    def size(self, needed: int) -> int:
        return bucket(needed) if self.bucketed else needed

    def bounds(self, radius: int | None) -> list[Tensor] | None:
        """For each sequence [Q, 2]: the start and the stop of the keys that each query sees. None if all see all."""
        if self.stops is not None:
            return [F.pad(stops[:, None], (1, 0)) for stops in self.stops]
        if radius is None or max(map(len, self.keys)) <= radius + 1:
            return None
        window = torch.tensor([-radius, radius + 1])
        return [(at[:, None] + window).clamp_(0, len(keys)) for at, keys in zip(self.queries, self.keys, strict=True)]


def _mask(bounds: Tensor, keys: int) -> Tensor:
    """[..., Q, 2] to [..., Q, keys]."""
    columns = torch.arange(keys, device=bounds.device)
    return (columns >= bounds[..., :1]) & (columns < bounds[..., 1:])


class _Call(NamedTuple):
    sequences: int  # the number of sequences, which are consecutive and have the same shape
    queries: int  # the total over all sequences
    keys: range
    mask: Tensor | None = None


class Looped:
    """One call for each run of sequences with the same shape. It needs no padding or copies, which suits a CPU."""

    def __init__(self, spans: Spans, radius: int | None, device: torch.device) -> None:
        self.calls: list[_Call] = []
        if (all_bounds := spans.bounds(radius)) is not None:
            for own, keys in zip(all_bounds, spans.keys, strict=True):
                for bounds in own.split(MASKED_QUERY_CHUNK):
                    first, stop = int(bounds.min()), int(bounds.max())
                    mask = _mask(upload(bounds - first, device), stop - first)
                    self.calls.append(_Call(1, len(bounds), keys[first:stop], mask))
            return
        for count, keys in zip(map(len, spans.queries), spans.keys, strict=True):
            size, queries, rows, _ = self.calls[-1] if self.calls else (0, 0, range(0), None)
            if size and (queries, len(rows), rows.stop) == (size * count, size * len(keys), keys.start):
                self.calls[-1] = _Call(size + 1, queries + count, range(rows.start, keys.stop))
            else:
                self.calls.append(_Call(1, count, keys))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        outputs, is_grouped = list[Tensor](), k.shape[1] < q.shape[1]
        by_call = q.split([call.queries for call in self.calls])
        for queries, (size, _, rows, mask) in zip(by_call, self.calls, strict=True):
            # With few queries, as in a cached step, copying the keys costs more than the faster products save.
            is_large = len(queries) >= size * PRODUCT_QUERY_CHUNK and len(rows) * q.shape[2] >= size * LONG_KEYS
            parts = queries, k[rows.start : rows.stop], v[rows.start : rows.stop]
            if mask is None and is_large and prefers_onednn(q):
                outputs += map(_by_products, *(x.chunk(size) for x in parts))
                continue
            queries, keys, values = (x.view(size, -1, *x.shape[1:]).transpose(1, 2) for x in parts)  # [size, H, T, h]
            out = F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=is_grouped)
            outputs.append(out.transpose(1, 2).flatten(2).flatten(0, 1))
        return join(outputs)


def _by_products(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One sequence's attention, as two of oneDNN's products for each key head. torch's fused kernel uses MKL's."""
    size = q.shape[2]
    grouped = (q * size**-0.5).unflatten(1, (k.shape[1], -1))  # [T, G, H / G, h]. Each result replaces its query
    for head, keys, values in zip(grouped.unbind(1), *(x.transpose(0, 1).contiguous() for x in (k, v)), strict=True):
        for part in head.split(PRODUCT_QUERY_CHUNK):
            weights = onednn_product(part.reshape(-1, size).contiguous(), keys).softmax(-1)
            part.copy_(onednn_product(weights, values.T).view_as(part))
    return grouped.flatten(1)


class Padded:
    """One fused call on sequences that are padded to the same length. It works with any dtype."""

    def __init__(self, spans: Spans, radius: int | None, device: torch.device) -> None:
        counts = torch.tensor([len(positions) for positions in spans.queries])[:, None]
        starts, lengths = torch.tensor([(rows.start, len(rows)) for rows in spans.keys]).T[..., None]
        q_columns, k_columns = (torch.arange(spans.size(int(sizes.max()))) for sizes in (counts, lengths))
        is_query, is_key = q_columns < counts, k_columns < lengths  # [B, Q], [B, K]
        real = is_query.flatten().nonzero()[:, 0]
        # Padding repeats a real row, so that it is always finite.
        self.q_rows = upload((counts.cumsum(0) - counts + q_columns) * is_query, device)
        self.k_rows = upload(starts + k_columns * is_key, device)
        self.out_rows = upload(F.pad(real, (0, spans.size(len(real)) - len(real))), device)
        self.mask = upload(is_key, device)[:, None, None]
        if (bounds := spans.bounds(radius)) is not None:
            padded = F.pad(pad_sequence(bounds, batch_first=True), (0, 0, 0, len(q_columns) - int(counts.max())))
            padded[..., 1].clamp_(min=1)
            self.mask = _mask(upload(padded, device)[:, None], len(k_columns))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        (batch, length), groups, size = self.q_rows.shape, k.shape[1], k.shape[2]
        # The fused kernels that accept a mask do not support grouped-query attention. So query heads that share a
        # key head are treated as extra queries of that head.
        queries = q[self.q_rows].view(batch, length, groups, -1, size).transpose(1, 2).flatten(2, 3)
        keys, values = k[self.k_rows].transpose(1, 2), v[self.k_rows].transpose(1, 2)
        mask = self.mask  # [B, 1, 1 or Q, K]
        if mask.shape[2] > 1 and groups < q.shape[1]:
            mask = mask.repeat_interleave(q.shape[1] // groups, dim=2)
        out = F.scaled_dot_product_attention(queries, keys, values, mask)
        return out.unflatten(2, (length, -1)).transpose(1, 2).reshape(batch * length, -1)[self.out_rows]


class Flash:
    """FlashAttention's variable-length kernel: one call, with no padding and no copy of the keys."""

    def __init__(self, spans: Spans, radius: int | None, device: torch.device) -> None:
        def on_device(values: list[int]) -> Tensor:
            return upload(torch.tensor(values, dtype=torch.int32), device)

        counts = [len(positions) for positions in spans.queries]
        self.q_starts = on_device([0, *accumulate(counts)])
        self.k_starts = on_device([*(rows.start for rows in spans.keys), spans.keys[-1].stop])
        self.k_lengths = on_device([len(rows) for rows in spans.keys])
        # At 1 the kernel takes a decoding shortcut that assumes exactly one query in every sequence.
        self.max_q = spans.size(max(2, *counts))
        self.max_k = spans.size(max(map(len, spans.keys)))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, *_ = operators.flash_attention(
            q, k, v, self.q_starts, self.k_starts, self.max_q, self.max_k, 0.0, False, False, seqused_k=self.k_lengths
        )
        return out.flatten(1)


def choose(like: Tensor, head_size: int, masked: bool, bucketed: bool) -> type[Looped | Padded | Flash]:
    """Choose the best kernel for the device and dtype of `like`."""
    if _has_flash(like, head_size) and not masked:
        return Flash
    return Padded if bucketed or like.is_cuda else Looped


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Turn off cuDNN's attention. It builds a plan for each new shape, and our shapes change on nearly every call."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _has_flash(like: Tensor, head_size: int) -> bool:
    return (
        like.is_cuda
        and operators.flash_attention is not None
        and like.dtype != torch.float32
        and head_size % 8 == 0
        and head_size <= 256
        and torch.version.hip is None
        and torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(like.device) >= (8, 0)
    )
