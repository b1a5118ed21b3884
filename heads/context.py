"""One encoder pass over a few sibling queries and many items, with classification and regression heads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pandas as pd
from pydantic import NonNegativeFloat, PositiveInt
from scipy.special import softmax
from torch import Tensor
from torch.nn.functional import cross_entropy

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.engines import check_engine, load_engine
from rankstack.backbones.spans import Spans, lay_out, span_states
from rankstack.backbones.tokenizer import Tokenizer
from rankstack.core import ordered
from rankstack.core.arrays import Array, chunks, stack_padded
from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError
from rankstack.core.scores import SMALLEST_PROBABILITY
from rankstack.core.settings import Affects
from rankstack.core.shard import Shard
from rankstack.core.templates import Template
from rankstack.heads.base import Batch, Loss, Process, Reranker, Setup, Slate, TextHeadConfig, Verdict
from rankstack.heads.context_network import Inputs, Layers
from rankstack.heads.score_matrix import ScoreMatrix, Targets, sibling_groups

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
    position: Annotated[Literal["regression", "bins", "pointer"], Affects.OUTPUT] = "regression"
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

        def loss(chosen: Sequence[Window], inputs: Inputs, targets: Targets) -> Tensor:
            placed = inputs.to(self.device)
            outputs = self._read(chosen, inputs.is_text, placed)
            return process.mean(self._loss(placed, outputs, targets.to(self.device)), len(batch.slates))

        lengths = np.array([sum(map(len, each.spans)) for each in windows])
        micro_batches = [windows[cut] for cut in chunks(lengths, self.backbone.batch_tokens)]
        return [
            partial(loss, chosen, self._inputs(chosen), Targets.of(data, [each.matrix for each in chosen]))
            for chosen in micro_batches
        ]

    def rescore(self, shard: Shard, slates: Sequence[Slate]) -> Verdict:
        windows = self._windows(shard.data, slates, None)
        inputs = self._inputs(windows)
        outputs = self._read(windows, inputs.is_text, inputs.to(self.device))
        found = {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
        return Verdict.concat(
            self._verdict(window, {name: values[row] for name, values in found.items()})
            for row, window in enumerate(windows)
        )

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

    def _inputs(self, windows: Sequence[Window]) -> Inputs:
        def of(window: Window) -> Inputs:
            matrix, is_ordered = window.matrix, window.centres is not None
            return Inputs(
                prior=matrix.prior,
                centres=np.asarray(window.centres if is_ordered else np.zeros(len(matrix.items)), np.float32),
                half_width=np.array([window.half_width], np.float32),
                follows_on=(np.diff(matrix.items, prepend=-2) == 1) & is_ordered,
                is_query=np.ones(len(matrix.queries), bool),
                is_item=np.ones(len(matrix.items), bool),
            )

        return Inputs(*map(stack_padded, zip(*map(of, windows), strict=True)))

    def _read(self, windows: Sequence[Window], is_text: Array, inputs: Inputs) -> dict[str, Tensor]:
        is_ordered, show_scores = windows[0].centres is not None, self.config.show_scores
        hints = self.layers.hints(inputs, is_ordered, show_scores)
        states = span_states(self.backbone, [each.spans for each in windows], is_text, hints)
        outputs: dict[str, Tensor] = self.layers(states, inputs, is_ordered, show_scores)
        return outputs

    def _loss(self, inputs: Inputs, outputs: dict[str, Tensor], targets: Targets) -> Tensor:
        config, truth = self.config, targets.positions  # [batch, queries]
        loss = config.pointer_weight * targets.ranking_loss(outputs["pointer"])
        if "relevance" in outputs:
            # Nearly every relevance is 0, so the absolute error would be least for a head that never tried.
            errors = (targets.real(outputs["relevance"]) - targets.labels.relevance) * targets.labels.mask
            return loss + config.regression_weight * errors.square().sum()
        true_bins = targets.real(truth * config.bins).long().clamp(max=config.bins - 1)
        loss += config.regression_weight * targets.real(outputs["position"] - truth).abs().sum()
        loss += config.bins_weight * cross_entropy(targets.real(outputs["bins"]), true_bins, reduction="sum")
        query_errors = (outputs["query_anchors"] - truth).abs() * inputs.is_query
        item_errors = (outputs["item_anchors"] - inputs.centres - inputs.half_width).abs() * inputs.is_item
        queries, items = inputs.is_query.sum(1), inputs.is_item.sum(1)  # [batch]
        anchor_error = (query_errors.sum(1) + item_errors.sum(1)) / (queries + items)
        total: Tensor = loss + config.anchor_weight * (anchor_error * queries).sum()
        return total

    def _verdict(self, window: Window, padded: dict[str, Array]) -> Verdict:
        matrix = window.matrix
        if window.centres is None:
            return Verdict(matrix.pairs(score=padded["pointer"], relevance=padded["relevance"]))
        queries, items = map(slice, matrix.prior.shape)
        bins = softmax(padded["bins"][queries], 1)
        regressed = "position" if self.config.position == "regression" else "regression_position"
        columns = {
            regressed: padded["position"][queries],
            "bin_position": ((bins.cumsum(1) < 0.5).sum(1) + 0.5) / self.config.bins,
            "bin_probability": bins.max(1),
        }
        if self.config.position == "bins":
            columns["position"] = columns["bin_position"]
        if self.config.anchor_weight:
            anchors, ends = np.sort(padded["item_anchors"][items]), window.centres + window.half_width
            guesses = padded["query_anchors"][queries]
            columns["anchored_position"] = np.interp(guesses, np.r_[0, anchors, 1], np.r_[0, ends, 1])
        return Verdict(matrix.pairs(score=padded["pointer"]), pd.DataFrame(columns, matrix.queries))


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
