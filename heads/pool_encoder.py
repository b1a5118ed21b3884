"""A transformer over sibling queries and their items, with one token a text. It adds to what a grid reads."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

ATTENTION_HEADS = 4
MATCHES, MATCH_WIDTH = 8, 16  # learnt similarities between two texts, and the width of each
FREQUENCIES = 8  # of the Fourier features of an item's place
SHARPNESS = 15.0  # turns cosines into logits


class Encoded(NamedTuple):
    queries: Tensor  # [queries, width]
    items: Tensor  # [items, width]
    cells: Tensor  # [queries, items, CELL_CHANNELS]
    query_pairs: Tensor  # [queries, queries, PAIR_CHANNELS]
    similarity: Tensor  # [queries, items]: log-probabilities from the vectors' cosines alone
    position: Tensor  # [queries]: from 0 to 1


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
        """`texts` is [texts, width], and `bias` is [heads, texts, texts]."""
        q, k, v = self.attend(texts).view(len(texts), 3, ATTENTION_HEADS, -1).permute(1, 2, 0, 3)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, bias)  # [heads, texts, width / heads]
        texts = texts + self.out(attended.transpose(0, 1).flatten(1))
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

    def forward(self, vectors: Tensor, query_numbers: Tensor, item_numbers: Tensor, prior: Tensor) -> Encoded:
        """`vectors` has the queries, then the items. `prior` is the earlier log-probabilities: [queries, items]."""
        count, vectors = len(prior), nn.functional.normalize(vectors)
        cosines = vectors @ vectors.T  # [texts, texts]
        earlier = nn.functional.pad(prior.exp().sqrt(), (count, 0, 0, prior.shape[1]))  # [texts, texts]
        bias = self.attention_bias(4 * torch.stack([cosines, earlier + earlier.T], -1)).permute(2, 0, 1)

        scaled = self.dropout(vectors) * self.vector_scale
        queries = self.query(torch.cat([scaled[:count], query_numbers], 1))
        texts = torch.cat([queries, self._items(torch.cat([scaled[count:], item_numbers], 1))])
        for layer in self.layers:
            texts = layer(texts, bias)
        queries, items = self.norm(texts).tensor_split([count])

        to_items, to_queries = cosines[:count, count:], cosines[:count, :count]
        spread = to_items.var(1, correction=0, keepdim=True).add(1e-3).sqrt()
        standard = (to_items - to_items.mean(1, keepdim=True)) / spread / 2
        similarities = torch.stack([4 * to_items, standard, standard - standard.amax(0)], -1)
        asks = self.asks(queries)
        return Encoded(
            queries,
            items,
            cells=torch.cat([similarities, _matches(asks, self.item_answers(items))], -1),
            query_pairs=torch.cat([4 * to_queries[..., None], _matches(asks, self.query_answers(queries))], -1),
            similarity=(SHARPNESS * to_items).log_softmax(1),
            position=self.position(queries)[:, 0].sigmoid(),
        )

    def _items(self, features: Tensor) -> Tensor:
        """In an ordered pool, each item also gets its place and its two neighbours. [items, width]"""
        if self.neighbours is None:
            unordered: Tensor = self.item(features)
            return unordered
        places = (torch.arange(len(features), device=features.device) + 0.5) / len(features)
        angles = places[:, None] * torch.pi * torch.arange(1, FREQUENCIES + 1, device=features.device)
        items = self.item(torch.cat([features, angles.sin(), angles.cos()], 1))
        padded = nn.functional.pad(items, (0, 0, 1, 1))
        ordered: Tensor = items + self.neighbours(torch.cat([padded[:-2], items, padded[2:]], 1))
        return ordered


def _matches(rows: Tensor, columns: Tensor) -> Tensor:
    """Dot products in each of several subspaces: [rows, columns, MATCHES]."""
    rows, columns = (each.unflatten(1, (MATCHES, MATCH_WIDTH)) for each in (rows, columns))
    return torch.einsum("rmd,cmd->rcm", rows, columns) / (MATCH_WIDTH / 2)
