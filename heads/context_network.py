"""The layers that a `context` head puts before and after its encoder."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from rankstack.backbones.devices import to_device
from rankstack.core.arrays import Array
from rankstack.heads.score_matrix import masked

FREQUENCIES = 8  # of the Fourier features in which the model sees a position


class Inputs(NamedTuple):
    """What is known of a batch of windows besides their text, padded with zeros."""

    prior: Any  # [batch, queries, items]: the earlier stage's probabilities
    centres: Any  # [batch, items]: the middle of each item's interval, in an ordered pool
    half_width: Any  # [batch, 1]: of those intervals
    follows_on: Any  # [batch, items]: whether the item before it here is the one before it in the pool
    is_query: Any  # [batch, queries]: False for padding
    is_item: Any  # [batch, items]: the same

    @property
    def is_text(self) -> Array:
        """On the host: [batch, queries + items]."""
        return np.hstack([self.is_query, self.is_item])

    def to(self, device: torch.device) -> Self:
        return type(self)(*(to_device(array, device) for array in self))


class Layers(nn.Module):
    """Zeroed where they add to something, so that training starts from the encoder and the earlier stage."""

    def __init__(self, width: int, embedding_width: int, bins: int) -> None:
        super().__init__()
        self.hint = _zero_init(nn.Linear(3 + 2 * FREQUENCIES, embedding_width))
        self.query = _zero_init(nn.Linear(width, width))
        self.item = _zero_init(nn.Linear(2 * width, width))
        self.relevance = _zero_init(nn.Linear(width, width))
        self.offset = _zero_init(nn.Linear(2 * width, 1))
        self.anchor = _zero_init(nn.Linear(width, 1))
        self.bins = nn.Linear(width + 2 * FREQUENCIES, bins)
        self.trust = nn.Parameter(torch.tensor([1.0, 1.0]))  # the weights of the cosine and of the earlier stage

    def hints(self, inputs: Inputs, is_ordered: bool, show_scores: bool) -> Tensor:
        """What a text can't say for itself: its role, its earlier probability and its place. [batch, texts, width]"""
        prior = inputs.prior * show_scores
        top = torch.cat([prior.amax(2), prior.amax(1)], 1)  # [batch, texts]
        is_query = nn.functional.pad(inputs.is_query.float(), (0, prior.shape[2]))
        item_places = _fourier_features(inputs.centres) * is_ordered
        places = torch.cat([prior @ item_places, item_places], 1)
        numbers = torch.stack([is_query, top, top.clamp(min=1e-4).log() / 10], 2)
        hints: Tensor = self.hint(torch.cat([numbers, places], 2))
        return hints

    def forward(self, states: Tensor, inputs: Inputs, is_ordered: bool, show_scores: bool) -> dict[str, Tensor]:
        """`states` is [batch, texts, width], with the queries first."""
        queries, items = states.tensor_split([inputs.prior.shape[1]], 1)
        previous_items = items.roll(1, 1) * inputs.follows_on[..., None]
        keys = normalize(items + self.item(torch.cat([items, previous_items], 2)), dim=2)
        cosines = normalize(queries + self.query(queries), dim=2) @ keys.mT  # [batch, queries, items]
        earlier = inputs.prior.clamp(min=1e-6).log() * show_scores
        pointer = masked(10 * self.trust[0] * cosines + self.trust[1] * earlier, inputs.is_item[:, None])
        if not is_ordered:
            return {"pointer": pointer, "relevance": self.relevance(queries) @ keys.mT}

        # Regressing from the pointer's mean leaves only the correction to be learnt.
        attention = pointer.softmax(2)
        offset = self.offset(torch.cat([queries, attention @ items], 2))[..., 0].tanh() * inputs.half_width
        places = 4 * attention @ _fourier_features(inputs.centres)
        return {
            "pointer": pointer,
            "position": (attention * inputs.centres[:, None]).sum(2) + offset,  # [batch, queries]
            "bins": self.bins(torch.cat([queries, places], 2)),  # [batch, queries, bins]
            "query_anchors": self.anchor(queries)[..., 0].sigmoid(),  # [batch, queries]
            "item_anchors": self.anchor(items)[..., 0].sigmoid(),  # [batch, items]
        }


def _fourier_features(positions: Tensor) -> Tensor:
    angles = positions[..., None] * torch.pi * 2.0 ** torch.arange(-1, FREQUENCIES - 1, device=positions.device)
    return torch.cat([angles.sin(), angles.cos()], -1)


def _zero_init(layer: nn.Linear) -> nn.Linear:
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer
