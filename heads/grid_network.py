"""The grid's layers. They treat queries as a set, and items as a set or a sequence."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from rankstack.heads.pool_encoder import CELL_CHANNELS, PAIR_CHANNELS, PoolEncoder, PoolEncoderShape

HEADS = 4
PAIR_WIDTH = 16


class Inputs(NamedTuple):
    prior: Any  # [queries, items]: the earlier log-probabilities
    cells: Any  # [queries, items, channels]
    queries: Any  # [queries, numbers]
    items: Any  # [items, numbers]
    query_pairs: Any  # [queries, queries, channels]
    query_vectors: Any  # [queries, dimensions]
    item_vectors: Any  # [items, dimensions]


class Outputs(NamedTuple):
    pointer: Tensor  # [queries, items]: logits over the items
    before: Tensor  # [queries, items]: logits that the query comes before each item's end
    order: Tensor  # [queries, queries]: logits that the row's query comes first, if they share an item
    similarity: Tensor | None = None  # with a transformer, as in `Encoded`
    position: Tensor | None = None  # the same


class Sizes(NamedTuple):
    cells: int
    queries: int
    items: int
    query_pairs: int
    vectors: int
    ordered: bool

    @classmethod
    def of(cls, inputs: Inputs, ordered: bool) -> Self:
        tables = (inputs.cells, inputs.queries, inputs.items, inputs.query_pairs, inputs.query_vectors)
        cells, queries, items, query_pairs, vectors = (each.shape[-1] for each in tables)
        return cls(cells, queries, items, query_pairs, vectors, ordered)


class Block(nn.Module):
    """Pools over each row, attends over similar queries in each column, and mixes in the neighbouring columns."""

    def __init__(self, width: int, reach: int) -> None:
        super().__init__()
        self.reach = reach  # to the neighbouring items; 0 where they have no order
        self.norm = nn.LayerNorm(width)
        self.guesses = nn.Linear(width, HEADS)
        self.row = nn.Linear(HEADS * width, width)
        self.match = nn.Linear(width, 2 * width)
        self.pair_bias = nn.Linear(PAIR_WIDTH, HEADS)
        self.mix = nn.Linear((4 if reach else 2) * width + 4 * HEADS, width)
        self.out = nn.Linear(width, width)

    def forward(self, cells: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.norm(cells)  # [queries, items, width]
        queries, items, width = normed.shape
        pooling = self.guesses(normed).softmax(1)  # [queries, items, heads]
        rows = self.row((pooling.mT @ normed).flatten(1))  # [queries, width]
        standing = pooling.cumsum(1) if self.reach else pooling - pooling.amax(0)
        weights = torch.stack([pooling, standing], -1)  # [queries, items, heads, 2]

        q, k = self.match(rows).view(queries, 2, HEADS, -1).permute(1, 2, 0, 3)  # [heads, queries, width / heads]
        v = torch.cat([normed.view(queries, items, HEADS, -1), weights], -1)
        bias = self.pair_bias(pairs).permute(2, 0, 1)  # [heads, queries, queries]
        attention = (q @ k.mT / width + bias).softmax(-1)
        attended = torch.einsum("hqs,sihc->qihc", attention, v)

        features = [normed, weights.flatten(2), attended.flatten(2)]
        if self.reach:
            padded = nn.functional.pad(normed, (0, 0, self.reach, self.reach))
            features += [padded[:, :items], padded[:, -items:]]  # the columns to the left and to the right
        hidden = nn.functional.gelu(self.mix(torch.cat(features, -1)) + rows[:, None])
        return cells + self.out(hidden), rows


class GridNetwork(nn.Module):
    def __init__(self, sizes: Sizes, width: int, layers: int, vector_dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(vector_dropout)
        self.vector_scale = sizes.vectors**0.5 / 4
        self.cell = nn.Linear(sizes.cells, width)
        # One more input each, a constant, since a task may have no numbers and a recipe no vectors.
        self.query = nn.Linear(1 + sizes.queries + sizes.vectors, 2 * width)
        self.item = nn.Linear(1 + sizes.items + sizes.vectors, 2 * width)
        self.pair = nn.Sequential(nn.Linear(sizes.query_pairs, PAIR_WIDTH), nn.GELU())
        self.blocks = nn.ModuleList(Block(width, sizes.ordered * (1, 1, 2, 4)[layer % 4]) for layer in range(layers))
        self.readout = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2))
        self.trust = nn.Parameter(torch.tensor(0.5))
        self.lateness, self.pair_order = nn.Linear(2 * width, 1), nn.Linear(PAIR_WIDTH, 1)

    def forward(self, inputs: Inputs) -> Outputs:
        query, query_key = self.query(self._features(inputs.queries, inputs.query_vectors)).chunk(2, 1)
        item, item_key = self.item(self._features(inputs.items, inputs.item_vectors)).chunk(2, 1)
        cells = (
            self.cell(inputs.cells) + query[:, None] + item + query_key[:, None] * item_key
        )  # [queries, items, width]
        pairs = self.pair(inputs.query_pairs)
        for block in self.blocks:
            cells, rows = block(cells, pairs)

        pointer, before = self.readout(cells).unbind(-1)
        pointer = pointer + self.trust * inputs.prior
        before = before + pointer.softmax(1).cumsum(1).logit(1e-4)
        order = self.pair_order(pairs)[..., 0] - self.lateness(torch.cat([rows, query], 1))
        return Outputs(pointer, before, order - order.T)

    def _features(self, numbers: Tensor, vectors: Tensor) -> Tensor:
        return torch.cat([numbers.new_ones(len(numbers), 1), numbers, self.dropout(vectors) * self.vector_scale], 1)


class TransformerGridNetwork(nn.Module):
    """A grid that reads a `PoolEncoder`'s states in place of the vectors themselves."""

    def __init__(self, sizes: Sizes, width: int, layers: int, vector_dropout: float, shape: PoolEncoderShape) -> None:
        super().__init__()
        self.encoder = PoolEncoder(sizes.vectors, sizes.queries, sizes.items, sizes.ordered, vector_dropout, shape)
        widened = sizes._replace(
            cells=sizes.cells + CELL_CHANNELS, query_pairs=sizes.query_pairs + PAIR_CHANNELS, vectors=shape.width
        )
        self.grid = GridNetwork(widened, width, layers, vector_dropout=0)
        self.grid.vector_scale = 0.5  # states are not unit vectors

    def forward(self, inputs: Inputs) -> Outputs:
        vectors = torch.cat([inputs.query_vectors, inputs.item_vectors])
        encoded = self.encoder(vectors, inputs.queries, inputs.items, inputs.prior)
        widened = inputs._replace(
            prior=(inputs.prior + encoded.similarity) / 2,
            cells=torch.cat([inputs.cells, encoded.cells], -1),
            query_pairs=torch.cat([inputs.query_pairs, encoded.query_pairs], -1),
            query_vectors=encoded.queries,
            item_vectors=encoded.items,
        )
        outputs: Outputs = self.grid(widened)
        return outputs._replace(similarity=encoded.similarity, position=encoded.position)
