"""A transformer over sibling queries and their items, with one token a text. It adds to what a grid reads."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rankstack.heads.grid_inputs import Inputs
from rankstack.heads.score_matrix import masked

ATTENTION_HEADS = 4
MATCHES, MATCH_WIDTH = 8, 16  # learnt similarities between two texts, and the width of each
FREQUENCIES = 8  # of the Fourier features of an item's place
SHARPNESS = 15.0  # turns cosines into logits


class Encoded(NamedTuple):
    queries: Tensor  # [batch, queries, width]
    items: Tensor  # [batch, items, width]
    cells: Tensor  # [batch, queries, items, CELL_CHANNELS]
    query_pairs: Tensor  # [batch, queries, queries, PAIR_CHANNELS]
    similarity: Tensor  # [batch, queries, items]: log-probabilities from the vectors' cosines alone
    position: Tensor  # [batch, queries]: from 0 to 1


CELL_CHANNELS, PAIR_CHANNELS = 3 + MATCHES, 1 + MATCHES


class PoolEncoderShape(NamedTuple):
    width: int
    layers: int
    dropout: float


class Layer(nn.Module):
    """Pre-norm, with a bias on the attention logits."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, texts: Tensor, bias: Tensor) -> Tensor:
        """`texts` is [batch, texts, width], and `bias` is [batch, heads, texts, texts]."""
        q, k, v = self.attend(texts).unflatten(2, (3, ATTENTION_HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, bias)  # [batch, heads, texts, width / heads]
        texts = texts + self.out(attended.transpose(1, 2).flatten(2))
        result: Tensor = texts + self.feed_forward(texts)
        return result


class PoolEncoder(nn.Module):
    def __init__(
        self,
        vectors: int,
        query_numbers: int,
        item_numbers: int,
        ordered: bool,
        vector_dropout: float,
        shape: PoolEncoderShape,
    ) -> None:
        super().__init__()
        width, layers, dropout = shape
        self.dropout, self.vector_scale = nn.Dropout(vector_dropout), vectors**0.5 / 2
        self.query = nn.Linear(vectors + query_numbers, width)
        self.item = nn.Linear(vectors + item_numbers + 2 * FREQUENCIES * ordered, width)
        self.neighbours = nn.Linear(3 * width, width) if ordered else None
        self.attention_bias = nn.Linear(2, ATTENTION_HEADS)
        self.layers = nn.ModuleList(Layer(width, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.asks, self.item_answers, self.query_answers = (nn.Linear(width, MATCHES * MATCH_WIDTH) for _ in range(3))
        self.position = nn.Linear(width, 1)

    def forward(self, inputs: Inputs) -> Encoded:
        count = inputs.prior.shape[1]  # of the texts, the queries come first
        vectors = nn.functional.normalize(torch.cat([inputs.query_vectors, inputs.item_vectors], 1), dim=2)
        cosines = vectors @ vectors.mT  # [batch, texts, texts]
        scaled = self.dropout(vectors) * self.vector_scale
        queries = self.query(torch.cat([scaled[:, :count], inputs.queries], 2))
        items = self._items(torch.cat([scaled[:, count:], inputs.items], 2), inputs.is_item)
        texts, bias = torch.cat([queries, items], 1), self._bias(cosines, inputs)
        for layer in self.layers:
            texts = layer(texts, bias)
        queries, items = self.norm(texts).tensor_split([count], 1)

        to_items, to_queries = cosines[:, :count, count:], cosines[:, :count, :count]
        asks = self.asks(queries)
        return Encoded(
            queries,
            items,
            cells=torch.cat([_cosine_channels(to_items, inputs), _matches(asks, self.item_answers(items))], -1),
            query_pairs=torch.cat([4 * to_queries[..., None], _matches(asks, self.query_answers(queries))], -1),
            similarity=masked(SHARPNESS * to_items, inputs.is_item[:, None]).log_softmax(2),
            position=self.position(queries)[..., 0].sigmoid(),
        )

    def _bias(self, cosines: Tensor, inputs: Inputs) -> Tensor:
        """On the attention logits, from the cosines and the earlier probabilities. [batch, heads, texts, texts]"""
        queries, items = inputs.prior.shape[1:]
        earlier = nn.functional.pad(inputs.prior.exp().sqrt(), (queries, 0, 0, items))  # [batch, texts, texts]
        bias = self.attention_bias(4 * torch.stack([cosines, earlier + earlier.mT], -1)).permute(0, 3, 1, 2)
        is_text = torch.cat([inputs.is_query, inputs.is_item], 1)
        return masked(bias, is_text[:, None, None]).contiguous()  # as a GPU's fused attention needs it

    def _items(self, features: Tensor, is_item: Tensor) -> Tensor:
        """In an ordered pool, each item also gets its place and its two neighbours. [batch, items, width]"""
        if self.neighbours is None:
            unordered: Tensor = self.item(features)
            return unordered
        places = (is_item.cumsum(1) - 0.5) / is_item.sum(1, keepdim=True)  # [batch, items]
        angles = places[..., None] * torch.pi * torch.arange(1, FREQUENCIES + 1, device=features.device)
        items = self.item(torch.cat([features, angles.sin(), angles.cos()], 2)) * is_item[..., None]
        padded = nn.functional.pad(items, (0, 0, 1, 1))
        ordered: Tensor = items + self.neighbours(torch.cat([padded[:, :-2], items, padded[:, 2:]], 2))
        return ordered


def _cosine_channels(cosines: Tensor, inputs: Inputs) -> Tensor:
    """As they are, standardised in each row, and against the column's best: [batch, queries, items, 3]."""
    weights = (inputs.is_item / inputs.is_item.sum(1, keepdim=True))[..., None]  # of a mean: [batch, items, 1]
    centred = cosines - cosines @ weights
    standard = centred / (centred.square() @ weights + 1e-3).sqrt() / 2
    best = masked(standard, inputs.is_query[..., None]).amax(1, keepdim=True)
    return torch.stack([4 * cosines, standard, standard - best], -1)


def _matches(rows: Tensor, columns: Tensor) -> Tensor:
    """Dot products in each of several subspaces: [batch, rows, columns, MATCHES]."""
    rows, columns = (each.unflatten(2, (MATCHES, MATCH_WIDTH)) for each in (rows, columns))
    return torch.einsum("brmd,bcmd->brcm", rows, columns) / (MATCH_WIDTH / 2)
