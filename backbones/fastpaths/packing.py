"""Packs sequences into rows in which each shared prefix appears once.

Sorted, the sequences are the leaves of a prefix tree in depth-first order. A row lists that tree's nodes, and
a token attends to its ancestors at the position that it had in its own sequence. For a causal model with full
attention, this computes exactly what the separate sequences would.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.core.arrays import Array

MOST_SEQUENCES_A_ROW = 512


@dataclass(frozen=True)
class Row:
    ids: Array
    positions: Array
    subtree_ends: Array  # token j is an ancestor of token i when j <= i < subtree_ends[j]
    members: Array  # the sequences that it holds
    last_tokens: Array  # where each of them ends


def packable_length(checkpoint: Checkpoint) -> float:
    """The longest sequence that packs exactly: 0 if none does, and infinity if all do."""
    text = checkpoint.text_architecture
    rope = str(getattr(text, "rope_parameters", ""))  # one for the model, or one for each type of layer
    scaled_by_batch = "dynamic" in rope or "longrope" in rope
    if not checkpoint.family.packs or checkpoint.is_bidirectional or scaled_by_batch:
        return 0
    return getattr(text, "sliding_window", None) or np.inf


def distinct_prefixes(sequences: Sequence[list[int]]) -> int:
    """The tokens that these sequences take when packed together."""
    return sum(map(len, sequences)) - int(_shared_lengths(sorted(sequences)).sum())


def pack(sequences: Sequence[list[int]], row_limit: int, hidden_size: int) -> list[Row]:
    order = np.array(sorted(range(len(sequences)), key=sequences.__getitem__))
    ordered = [sequences[index] for index in order.tolist()]
    shared = _shared_lengths(ordered)
    cuts = _cheapest_cuts(np.array(list(map(len, ordered))), shared, row_limit, hidden_size)
    return [_row(ordered[start:end], shared[start:end], order[start:end]) for start, end in pairwise(cuts)]


def tree_mask(subtree_ends: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Additive, since a boolean mask is misread under eager attention."""
    token = torch.arange(subtree_ends.shape[1], device=subtree_ends.device)
    reach = torch.maximum(subtree_ends, token + 1)  # padding attends to itself
    visible = (token[None, :] <= token[:, None]) & (token[:, None] < reach[:, None, :])
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)[:, None]


def _shared_lengths(ordered: Sequence[list[int]]) -> Array:
    """How many tokens each sequence shares with the one before."""
    shared = [0]
    for before, after in pairwise(map(np.asarray, ordered)):
        length = min(len(before), len(after))
        differs = before[:length] != after[:length]
        shared.append(int(differs.argmax()) if differs.any() else length)
    return np.array(shared)


def _cheapest_cuts(lengths: Array, shared: Array, row_limit: int, hidden_size: int) -> list[int]:
    """A long row repeats fewer prefixes, but attention grows with its square. Find the best trade."""
    # For each token, a layer's projections cost about as much as attending to this many tokens.
    break_even = 5 * hidden_size
    added = np.r_[0, np.cumsum(lengths - shared)]
    cost, previous = np.zeros(len(lengths) + 1), np.zeros(len(lengths) + 1, int)
    for end in range(1, len(lengths) + 1):
        first = max(0, end - MOST_SEQUENCES_A_ROW)
        tokens = added[end] - added[first:end] + shared[first:end]
        totals = cost[first:end] + tokens * (1 + tokens / break_even)
        totals[:-1][tokens[:-1] > row_limit] = np.inf
        previous[end], cost[end] = first + totals.argmin(), totals.min()
    cuts = [len(lengths)]
    while cuts[-1]:
        cuts.append(int(previous[cuts[-1]]))
    return cuts[::-1]


def _row(sequences: Sequence[list[int]], shared: Array, members: Array) -> Row:
    ids: list[int] = []
    positions: list[int] = []
    path: list[int] = []  # the row's tokens that spell the current sequence
    last_tokens = []
    subtree_ends = np.zeros(sum(map(len, sequences)), int)
    for sequence, reused in zip(sequences, [0, *shared[1:].tolist()], strict=True):
        subtree_ends[path[reused:]] = len(ids)
        path[reused:] = range(len(ids), len(ids) + len(sequence) - reused)
        ids += sequence[reused:]
        positions += range(reused, len(sequence))
        last_tokens.append(path[-1])
    subtree_ends[path] = len(ids)
    return Row(np.array(ids), np.array(positions), subtree_ends[: len(ids)], members, np.array(last_tokens))
