"""Micro-batches sorted by length under a token budget, so that little of the work is padding."""

from collections.abc import Sequence

import numpy as np
import torch

from rankstack.backbones.devices import to_device
from rankstack.core.arrays import Array


def by_length(lengths: Sequence[int] | Array, budget: int, most_padding: int) -> list[Array]:
    """Group indices, longest first, so that an out-of-memory error comes at once."""
    return by_area(np.asarray(lengths)[:, None], budget, most_padding)


def by_area(shapes: Sequence[Sequence[int]] | Array, budget: int, most_padding: int) -> list[Array]:
    """The same for arrays of several dimensions, each of which is padded to the group's largest."""
    sides = np.array(shapes, int, ndmin=2)  # [arrays, dimensions]
    areas = sides.prod(1)[: len(shapes)]
    waiting, groups = np.argsort(-areas, kind="stable"), []
    while len(waiting):
        next_up = waiting[: max(budget // max(areas[waiting[0]], 1), 1)]
        padded = np.maximum.accumulate(sides[next_up]).prod(1) * np.arange(1, len(next_up) + 1)
        fits = (padded <= budget) & (padded - areas[next_up].cumsum() <= most_padding)
        group, waiting = np.split(waiting, [max(fits.sum(), 1)])
        groups.append(group)
    return groups


def pad(rows: Sequence[Sequence[int] | Array], value: int, device: torch.device) -> torch.Tensor:
    """Always on the right, whatever the tokenizer prefers, so positions don't depend on the batch."""
    table = np.full((len(rows), max(1, *map(len, rows))), value, np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return to_device(table, device)


def in_original_order(results: Sequence[torch.Tensor], groups: Sequence[Array]) -> torch.Tensor:
    joined = torch.cat(list(results))
    return joined.index_select(0, to_device(np.argsort(np.concatenate(groups)), joined.device))
