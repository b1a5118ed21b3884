"""Micro-batches sorted by length under a token budget, so that little of the work is padding."""

from collections.abc import Sequence

import numpy as np
import torch

from rankstack.core.arrays import Array


def by_length(lengths: Sequence[int] | Array, budget: int, most_padding: int) -> list[Array]:
    """Group indices, longest first, so that an out-of-memory error comes at once."""
    sizes = np.asarray(lengths)
    order = np.argsort(-sizes, kind="stable")
    groups = []
    start = 0
    while start < len(order):
        width = max(int(sizes[order[start]]), 1)
        fitting = order[start : start + max(budget // width, 1)]
        count = int(np.searchsorted(np.cumsum(width - sizes[fitting]), most_padding, "right"))
        groups.append(fitting[: max(count, 1)])
        start += len(groups[-1])
    return groups


def pad(rows: Sequence[Sequence[int] | Array], value: int, device: torch.device) -> torch.Tensor:
    """Always on the right, whatever the tokenizer prefers, so positions don't depend on the batch."""
    table = np.full((len(rows), max(1, *map(len, rows))), value, np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(table).to(device)


def in_original_order(results: Sequence[torch.Tensor], groups: Sequence[Array]) -> torch.Tensor:
    joined = torch.cat(list(results))
    return joined.index_select(0, torch.from_numpy(np.argsort(np.concatenate(groups))).to(joined.device))
