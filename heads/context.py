"""One encoder pass over a few sibling queries and many items, with classification and regression heads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.engines import check_engine, load_engine
from rankstack.backbones.spans import Spans, lay_out, span_states
from rankstack.backbones.tokenizer import Tokenizer
from rankstack.core import ordered
from rankstack.core.arrays import Array, chunks
from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError
from rankstack.core.scores import SMALLEST_PROBABILITY
from rankstack.core.settings import Affects
from rankstack.core.shard import Shard
from rankstack.core.templates import Template
from rankstack.heads.base import Batch, Loss, Process, Reranker, Setup, Slate, TextHeadConfig, Verdict, matrix_loss
from rankstack.heads.score_matrix import ScoreMatrix, sibling_groups

FREQUENCIES = 8  # of the Fourier features in which the model sees a position
FEWEST_TOKENS_A_TEXT = 4


class ContextConfig(TextHeadConfig):
    queries: PositiveInt = 3
    """How many siblings share a pass. Those whose earlier distributions are most alike go together."""
    items: PositiveInt = 40
    """How many items a pass shows: drawn by their earlier probability in training, and the likeliest after."""
    show_scores: bool = True
    """Give the model the earlier probabilities."""
    bins: PositiveInt = 100
    pointer_weight: NonNegativeFloat = 0.1
    """Of the stage's `loss` over the items shown."""
    regression_weight: NonNegativeFloat = 1.0
    """Of the absolute error of the position or, in an unordered pool, the squared error of each relevance."""
    bins_weight: NonNegativeFloat = 0.1
    """Of the cross-entropy over position bins."""
    anchor_weight: NonNegativeFloat = 0.0
    """Of a second regression, of the items' positions too. Sorted, these anchor the queries'."""
    position: Annotated[Literal["regression", "pointer"], Affects.OUTPUT] = "regression"
    """Which head places a query in an ordered pool. All outputs are passed on either way."""

    @property
    def reads_prior(self) -> bool:
        return self.show_scores

    def check_checkpoint(self, checkpoint: Checkpoint, trained: bool) -> None:
        checkpoint.check_body()
        check_engine(checkpoint, "token_states")
        if checkpoint.is_causal or Tokenizer(checkpoint).pretrained.sep_token_id is None:
            raise UserError(f"a context stage needs a BERT-like encoder, which '{self.backbone.model}' is not.")


@dataclass(frozen=True)
class Window:
    """The queries and items of one encoder pass."""

    matrix: ScoreMatrix
    spans: Spans  # the queries, then the items
    centres: Array | None  # of the items, in an ordered pool
    half_width: float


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


class Context(Reranker[ContextConfig]):
    Config = ContextConfig
    needs_answer = False

    def __init__(self, config: ContextConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        checkpoint = Checkpoint(config.backbone, setup.start)
        self.tokenizer = Tokenizer(checkpoint)
        self.backbone = load_engine(checkpoint, self.tokenizer, "token_states", setup.runtime, setup.trainable)
        embedding_width = self.backbone.model.get_input_embeddings().embedding_dim
        self.layers: Layers = self.own_layers(
            Layers(checkpoint.text_architecture.hidden_size, embedding_width, config.bins), setup
        )
        self.query_template, self.item_template = Template(config.query, "query"), Template(config.item, "item")
        self.most_texts = (self.tokenizer.limit - 1) // FEWEST_TOKENS_A_TEXT
        self.most_queries = min(config.queries, max(self.most_texts // 2, 1))

    def losses(self, batch: Batch, process: Process) -> list[Loss]:
        data = batch.shard.data
        windows = process.share(self._windows(data, batch.slates, batch.rng))

        def loss(chosen: Sequence[Window]) -> Tensor:
            terms = [self._loss(data, each, outputs) for each, outputs in zip(chosen, self._read(chosen), strict=True)]
            return process.mean(torch.stack(terms).sum(), len(batch.slates))

        lengths = np.array([sum(map(len, each.spans)) for each in windows])
        return [partial(loss, windows[cut]) for cut in chunks(lengths, self.backbone.batch_tokens)]

    def rescore(self, shard: Shard, slates: Sequence[Slate]) -> Verdict:
        windows = self._windows(shard.data, slates, None)
        pairs, outputs = [], []
        for each, tensors in zip(windows, self._read(windows), strict=True):
            found = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
            if each.centres is None:
                pairs.append(each.matrix.pairs(score=found["pointer"], relevance=found["relevance"]))
            else:
                pairs.append(each.matrix.pairs(score=found["pointer"]))
                outputs.append(pd.DataFrame(self._positions(each, found), index=each.matrix.queries))
        return Verdict(pd.concat(pairs), pd.concat(outputs) if outputs else None)

    def save(self, folder: Path) -> None:
        self.backbone.save(folder)
        self.save_layers(self.layers, folder)

    def _windows(self, data: RankingSet, slates: Sequence[Slate], rng: np.random.Generator | None) -> list[Window]:
        matrices = [
            self._with_likely_items(ScoreMatrix.of([siblings[row] for row in rows]), rng)
            for siblings in sibling_groups(data, slates)
            for rows in _similar_groups(ScoreMatrix.of(siblings).prior, self.most_queries, rng)
        ]
        query_ids = self._token_ids(data, self.query_template, [matrix.queries for matrix in matrices])
        item_ids = self._token_ids(data, self.item_template, [matrix.items for matrix in matrices])
        windows = []
        for matrix in matrices:
            texts = [query_ids[key] for key in matrix.queries] + [item_ids[key] for key in matrix.items]
            centres = ordered.centres(data, matrix.items) if data.ordered else None
            half_width = 0.5 / data.column("item", "item_count", matrix.items[:1])[0] if data.ordered else 0
            windows.append(Window(matrix, lay_out(self.tokenizer, texts), centres, half_width))
        return windows

    def _with_likely_items(self, matrix: ScoreMatrix, rng: np.random.Generator | None) -> ScoreMatrix:
        logits = np.log(matrix.prior.sum(0).clip(SMALLEST_PROBABILITY))
        if rng:  # the largest under Gumbel noise are a sample without replacement
            logits = logits + rng.gumbel(size=len(logits))
        count = min(self.config.items, self.most_texts - len(matrix.queries))
        return matrix.select(np.sort(np.argsort(-logits, kind="stable")[:count]))

    def _token_ids(self, data: RankingSet, template: Template, keys: list[Array]) -> dict[int, list[int]]:
        distinct = np.unique(np.concatenate(keys))
        return dict(zip(distinct, self.tokenizer.bare(template.own_drafts(data, distinct)), strict=True))

    def _hints(self, window: Window) -> Tensor:
        """What a text can't say for itself: its role, its earlier probability and its place. [texts, width]"""
        prior = self.tensor(window.matrix.prior) * self.config.show_scores  # [queries, items]
        queries = len(prior)
        top = torch.cat([prior.amax(1), prior.amax(0)])  # [texts]
        is_query = torch.arange(len(top), device=self.device) < queries
        places = torch.zeros(len(top), 2 * FREQUENCIES, device=self.device)
        if window.centres is not None:
            places[queries:] = _fourier_features(self.tensor(window.centres))
            places[:queries] = prior @ places[queries:]
        hints: Tensor = self.layers.hint(torch.column_stack([is_query, top, top.clamp(min=1e-4).log() / 10, places]))
        return hints

    def _read(self, windows: Sequence[Window]) -> list[dict[str, Tensor]]:
        spans = span_states(self.backbone, [each.spans for each in windows], list(map(self._hints, windows)))
        return list(map(self._outputs, windows, spans))

    def _outputs(self, window: Window, spans: Tensor) -> dict[str, Tensor]:
        layers, matrix, normalize = self.layers, window.matrix, nn.functional.normalize
        queries, items = spans.split([len(matrix.queries), len(matrix.items)])  # [queries or items, width]
        follows_on = (np.diff(matrix.items, prepend=-2) == 1) & (window.centres is not None)
        previous_items = items.roll(1, 0) * self.tensor(follows_on)[:, None]
        keys = normalize(items + layers.item(torch.cat([items, previous_items], 1)))
        cosines = normalize(queries + layers.query(queries)) @ keys.T  # [queries, items]
        earlier = self.tensor(matrix.prior).clamp(min=1e-6).log() * self.config.show_scores
        pointer = 10 * layers.trust[0] * cosines + layers.trust[1] * earlier
        if window.centres is None:
            return {"pointer": pointer, "relevance": layers.relevance(queries) @ keys.T}
        # Regressing from the pointer's mean leaves only the correction to be learnt.
        attention, centres = pointer.softmax(1), self.tensor(window.centres)
        offset = layers.offset(torch.cat([queries, attention @ items], 1))[:, 0].tanh() * window.half_width
        return {
            "pointer": pointer,
            "position": attention @ centres + offset,  # [queries]
            "bins": layers.bins(torch.cat([queries, 4 * attention @ _fourier_features(centres)], 1)),  # [queries, bins]
            "anchors": layers.anchor(spans)[:, 0].sigmoid(),  # [texts]
        }

    def _loss(self, data: RankingSet, window: Window, outputs: dict[str, Tensor]) -> Tensor:
        config, matrix = self.config, window.matrix
        loss = config.pointer_weight * matrix_loss(outputs["pointer"], matrix.slates, matrix.items)
        if window.centres is None:
            # Nearly every relevance is 0, so the absolute error would be least for a head that never tried.
            errors = outputs["relevance"] - self.tensor(matrix.dense(data.labels, "relevance")[0])
            return loss + config.regression_weight * errors.square().sum()
        truth = self.tensor(matrix.positions(data))  # [queries]
        true_bins = (truth * config.bins).long().clamp(max=config.bins - 1)
        true_anchors = torch.cat([truth, self.tensor(window.centres + window.half_width)])
        loss += config.regression_weight * (outputs["position"] - truth).abs().sum()
        loss += config.bins_weight * nn.functional.cross_entropy(outputs["bins"], true_bins, reduction="sum")
        return loss + config.anchor_weight * (outputs["anchors"] - true_anchors).abs().mean() * len(truth)

    def _positions(self, each: Window, found: dict[str, Array]) -> dict[str, Array]:
        assert each.centres is not None
        bins = torch.from_numpy(found["bins"]).softmax(1).numpy()
        columns = {
            "position" if self.config.position == "regression" else "regression_position": found["position"],
            "bin_position": ((bins.cumsum(1) < 0.5).sum(1) + 0.5) / self.config.bins,
            "bin_probability": bins.max(1),
        }
        if self.config.anchor_weight:
            guesses, anchors = np.split(found["anchors"], [len(each.matrix.queries)])
            ends = each.centres + each.half_width
            columns["anchored_position"] = np.interp(guesses, np.r_[0, np.sort(anchors), 1], np.r_[0, ends, 1])
        return columns


def _similar_groups(distributions: Array, size: int, rng: np.random.Generator | None) -> Iterator[Array]:
    """Groups of rows: each time one row, with the free rows whose distributions overlap its own the most."""
    overlap = np.sqrt(distributions) @ np.sqrt(distributions).T
    np.fill_diagonal(overlap, np.inf)
    by_peak = np.argsort(distributions.argmax(1), kind="stable")
    free = rng.permutation(by_peak) if rng else by_peak
    while len(free):
        members = free[np.argsort(-overlap[free[0], free], kind="stable")[:size]]
        yield np.sort(members)
        free = free[~np.isin(free, members)]


def _fourier_features(positions: Tensor) -> Tensor:
    angles = positions[:, None] * torch.pi * 2.0 ** torch.arange(-1, FREQUENCIES - 1, device=positions.device)
    return torch.cat([angles.sin(), angles.cos()], 1)


def _zero_init(layer: nn.Linear) -> nn.Linear:
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer
