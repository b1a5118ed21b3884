"""The grid's layers. They treat queries as a set, and items as a set or a sequence."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from rankstack.heads.grid_inputs import Inputs
from rankstack.heads.pool_encoder import CELL_CHANNELS, PAIR_CHANNELS, PoolEncoder, PoolEncoderShape
from rankstack.heads.score_matrix import masked

HEADS = 4
PAIR_WIDTH = 16


class Outputs(NamedTuple):
    pointer: Tensor  # [batch, queries, items]: logits over the items
    before: Tensor  # [batch, queries, items]: logits that the query comes before each item's end
    order: Tensor  # [batch, queries, queries]: logits that the row's query comes first, if they share an item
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

    def forward(self, cells: Tensor, pairs: Tensor, is_query: Tensor, is_item: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.norm(cells)  # [batch, queries, items, width]
        items, width = normed.shape[2:]
        pooling = masked(self.guesses(normed).mT, is_item[:, None, None]).softmax(3)  # [batch, queries, heads, items]
        rows = self.row((pooling @ normed).flatten(2))  # [batch, queries, width]
        if self.reach:
            standing = pooling.cumsum(3)
        else:
            standing = pooling - (pooling * is_query[:, :, None, None]).amax(1, keepdim=True)
        weights = torch.stack([pooling.mT, standing.mT], -1)  # [batch, queries, items, heads, 2]

        q, k = self.match(rows).unflatten(2, (2, HEADS, -1)).permute(2, 0, 3, 1, 4)  # [batch, heads, queries, …]
        v = torch.cat([normed.unflatten(3, (HEADS, -1)), weights], -1)
        bias = self.pair_bias(pairs).permute(0, 3, 1, 2)  # [batch, heads, queries, queries]
        attention = masked(q @ k.mT / width + bias, is_query[:, None, None]).softmax(3)
        attended = torch.einsum("bhqs,bsihc->bqihc", attention, v)

        features = [normed, weights.flatten(3), attended.flatten(3)]
        if self.reach:
            padded = nn.functional.pad(normed * is_item[:, None, :, None], (0, 0, self.reach, self.reach))
            features += [padded[:, :, :items], padded[:, :, -items:]]  # the columns to the left and to the right
        hidden = nn.functional.gelu(self.mix(torch.cat(features, -1)) + rows[:, :, None])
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
        query, query_key = self.query(self._features(inputs.queries, inputs.query_vectors))[:, :, None].chunk(2, 3)
        item, item_key = self.item(self._features(inputs.items, inputs.item_vectors))[:, None].chunk(2, 3)
        cells = self.cell(inputs.cells) + query + item + query_key * item_key  # [batch, queries, items, width]
        pairs = self.pair(inputs.query_pairs)
        for block in self.blocks:
            cells, rows = block(cells, pairs, inputs.is_query, inputs.is_item)

        pointer, before = self.readout(cells).unbind(-1)
        pointer = masked(pointer + self.trust * inputs.prior, inputs.is_item[:, None])
        before = before + pointer.softmax(2).cumsum(2).logit(1e-4)
        order = self.pair_order(pairs)[..., 0] - self.lateness(torch.cat([rows, query[:, :, 0]], 2))
        return Outputs(pointer, before, order - order.mT)

    def _features(self, numbers: Tensor, vectors: Tensor) -> Tensor:
        return torch.cat([nn.functional.pad(numbers, (1, 0), value=1), self.dropout(vectors) * self.vector_scale], 2)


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
        encoded = self.encoder(inputs)
        widened = inputs._replace(
            prior=(inputs.prior + encoded.similarity) / 2,
            cells=torch.cat([inputs.cells, encoded.cells], -1),
            query_pairs=torch.cat([inputs.query_pairs, encoded.query_pairs], -1),
            query_vectors=encoded.queries,
            item_vectors=encoded.items,
        )
        outputs: Outputs = self.grid(widened)
        return outputs._replace(similarity=encoded.similarity, position=encoded.position)
