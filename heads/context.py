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
from rankstack.backbones.spans import SpanEncoder, Spans
from rankstack.backbones.tokenizer import Tokenizer
from rankstack.core import ordered
from rankstack.core.arrays import Array, chunks
from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError
from rankstack.core.scores import SMALLEST_PROBABILITY
from rankstack.core.settings import Affects
from rankstack.core.shard import Shard
from rankstack.core.templates import Template
from rankstack.heads.base import Batch, Loss, Process, Reranker, Setup, Slate, TextHeadConfig, Verdict, cross_entropy
from rankstack.heads.sheet import Sheet, families

WAVES = 8  # frequencies in which a position is shown to the model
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
    """Of the cross-entropy over the items shown."""
    regression_weight: NonNegativeFloat = 1.0
    """Of the absolute error of the position or, in an unordered pool, the squared error of each relevance."""
    bins_weight: NonNegativeFloat = 0.1
    """Of the cross-entropy over position bins."""
    anchor_weight: NonNegativeFloat = 0.0
    """Of a second regression, of the items' positions too. Sorted, these anchor the queries'."""
    position: Annotated[Literal["regression", "pointer"], Affects.OUTPUT] = "regression"
    """Which head places a query in an ordered pool. All outputs are passed on either way."""

    def check_checkpoint(self, checkpoint: Checkpoint, trained: bool) -> None:
        checkpoint.check_body()
        if checkpoint.is_causal or Tokenizer(checkpoint).pretrained.sep_token_id is None:
            raise UserError(f"a context stage needs a BERT-like encoder, which '{self.backbone.model}' is not.")


@dataclass(frozen=True)
class Pass:
    sheet: Sheet
    spans: Spans  # the queries, then the items
    centres: Array | None  # of the items, in an ordered pool
    half_width: float


class Layers(nn.Module):
    def __init__(self, width: int, embedding_width: int, bins: int) -> None:
        super().__init__()
        self.hint = _silent(nn.Linear(3 + 2 * WAVES, embedding_width))
        self.query, self.item = _silent(nn.Linear(width, width)), _silent(nn.Linear(2 * width, width))
        self.relevance = _silent(nn.Linear(width, width))
        self.offset, self.anchor = _silent(nn.Linear(2 * width, 1)), _silent(nn.Linear(width, 1))
        self.bins = nn.Linear(width + 2 * WAVES, bins)
        self.trust = nn.Parameter(torch.tensor([1.0, 1.0]))  # in the cosine, and in the earlier stage


class Context(Reranker[ContextConfig]):
    Config = ContextConfig
    needs_answer = False

    def __init__(self, config: ContextConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        checkpoint = Checkpoint(config.backbone, setup.start)
        self.tokenizer = Tokenizer(checkpoint)
        self.backbone = SpanEncoder(checkpoint, self.tokenizer, "AutoModel", setup.runtime, setup.trainable)
        embedding_width = self.backbone.model.get_input_embeddings().embedding_dim
        self.layers: Layers = self.own_layers(
            Layers(checkpoint.text_architecture.hidden_size, embedding_width, config.bins), setup
        )
        self.query_template, self.item_template = Template(config.query, "query"), Template(config.item, "item")
        room = (self.tokenizer.limit - 1) // FEWEST_TOKENS_A_TEXT
        self.most_queries = min(config.queries, max(room // 2, 1))
        self.room = room

    def losses(self, batch: Batch, process: Process) -> list[Loss]:
        data = batch.shard.data
        passes = process.share(self._passes(data, batch.slates, batch.rng))

        def loss(chosen: Sequence[Pass]) -> Tensor:
            terms = [self._loss(data, each, outputs) for each, outputs in zip(chosen, self._read(chosen), strict=True)]
            return torch.stack(terms).sum() * (process.total / len(batch.slates))

        lengths = np.array([sum(map(len, each.spans)) for each in passes])
        return [partial(loss, passes[cut]) for cut in chunks(lengths, self.backbone.batch_tokens)]

    def rescore(self, shard: Shard, slates: Sequence[Slate]) -> Verdict:
        passes = self._passes(shard.data, slates, None)
        pairs, outputs = [], []
        for each, tensors in zip(passes, self._read(passes), strict=True):
            found = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
            if each.centres is None:
                pairs.append(each.sheet.pairs(score=found["pointer"], relevance=found["relevance"]))
            else:
                pairs.append(each.sheet.pairs(score=found["pointer"]))
                outputs.append(pd.DataFrame(self._positions(each, found), index=each.sheet.queries))
        return Verdict(pd.concat(pairs), pd.concat(outputs) if outputs else None)

    def save(self, folder: Path) -> None:
        self.backbone.save(folder)
        self.save_layers(self.layers, folder)

    def _passes(self, data: RankingSet, slates: Sequence[Slate], rng: np.random.Generator | None) -> list[Pass]:
        sheets = []
        for family in families(data, slates):
            for members in _alike(Sheet.of(family).prior, self.most_queries, rng):
                whole = Sheet.of([family[row] for row in members])
                logs = np.log(whole.prior.sum(0).clip(SMALLEST_PROBABILITY))
                # The largest under Gumbel noise are a sample without replacement.
                best = np.argsort(-(logs + rng.gumbel(size=len(logs))) if rng else -logs, kind="stable")
                sheets.append(whole.showing(np.sort(best[: min(self.config.items, self.room - len(members))])))

        queries, items = (
            np.unique(np.concatenate([getattr(sheet, side) for sheet in sheets])) for side in ("queries", "items")
        )
        query_ids = dict(zip(queries, self.tokenizer.bare(self.query_template.drafts(data, queries)), strict=True))
        item_ids = dict(zip(items, self.tokenizer.bare(self.item_template.drafts(data, items=items)), strict=True))
        return [
            Pass(
                sheet,
                self.backbone.lay_out(
                    [query_ids[key] for key in sheet.queries] + [item_ids[key] for key in sheet.items]
                ),
                ordered.centres(data, sheet.items) if data.ordered else None,
                0.5 / data.column("item", "item_count", sheet.items[:1])[0] if data.ordered else 0,
            )
            for sheet in sheets
        ]

    def _hints(self, each: Pass) -> Tensor:
        """What a text can't say for itself: its role, its earlier probability and its place."""
        prior = self.tensor(each.sheet.prior) * self.config.show_scores
        count = len(prior)
        mass = torch.cat([prior.amax(1), prior.amax(0)])
        is_query = torch.arange(len(mass), device=self.device) < count
        waves = torch.zeros(len(mass), 2 * WAVES, device=self.device)
        if each.centres is not None:
            waves[count:] = _waves(self.tensor(each.centres))
            waves[:count] = prior @ waves[count:]
        hints: Tensor = self.layers.hint(torch.column_stack([is_query, mass, mass.clamp(min=1e-4).log() / 10, waves]))
        return hints

    def _read(self, passes: Sequence[Pass]) -> list[dict[str, Tensor]]:
        spans = self.backbone.spans([each.spans for each in passes], list(map(self._hints, passes)))
        return list(map(self._outputs, passes, spans))

    def _outputs(self, each: Pass, spans: Tensor) -> dict[str, Tensor]:
        layers, unit = self.layers, nn.functional.normalize
        queries, items = spans.split([len(each.sheet.queries), len(each.sheet.items)])
        before = items.roll(1, 0) * self.tensor(np.diff(each.sheet.items, prepend=-2) == 1)[:, None]
        keys = unit(items + layers.item(torch.cat([items, before * (each.centres is not None)], 1)))
        earlier = self.tensor(each.sheet.prior).clamp(min=1e-6).log() * self.config.show_scores
        pointer = 10 * layers.trust[0] * unit(queries + layers.query(queries)) @ keys.T + layers.trust[1] * earlier
        if each.centres is None:
            return {"pointer": pointer, "relevance": layers.relevance(queries) @ keys.T}
        # Regressing from the pointer's mean leaves only the correction to be learnt.
        attention, centres = pointer.softmax(1), self.tensor(each.centres)
        offset = layers.offset(torch.cat([queries, attention @ items], 1))[:, 0].tanh() * each.half_width
        return {
            "pointer": pointer,
            "position": attention @ centres + offset,
            "bins": layers.bins(torch.cat([queries, 4 * attention @ _waves(centres)], 1)),
            "anchors": layers.anchor(spans)[:, 0].sigmoid(),
        }

    def _loss(self, data: RankingSet, each: Pass, outputs: dict[str, Tensor]) -> Tensor:
        config, sheet = self.config, each.sheet
        loss = config.pointer_weight * cross_entropy(outputs["pointer"], self.tensor(sheet.target))
        if each.centres is None:
            # Nearly every relevance is 0, so the absolute error would be least for a head that never tried.
            return (
                loss
                + config.regression_weight * (outputs["relevance"] - self.tensor(sheet.relevance(data))).square().sum()
            )
        truth = self.tensor(sheet.positions(data))
        bins = nn.functional.cross_entropy(
            outputs["bins"], (truth * config.bins).long().clamp(max=config.bins - 1), reduction="sum"
        )
        anchors = (outputs["anchors"] - torch.cat([truth, self.tensor(each.centres + each.half_width)])).abs().mean()
        regression = (outputs["position"] - truth).abs().sum()
        return (
            loss
            + config.regression_weight * regression
            + config.bins_weight * bins
            + config.anchor_weight * anchors * len(truth)
        )

    def _positions(self, each: Pass, found: dict[str, Array]) -> dict[str, Array]:
        assert each.centres is not None
        bins = torch.from_numpy(found["bins"]).softmax(1).numpy()
        columns = {
            "position" if self.config.position == "regression" else "regression_position": found["position"],
            "bin_position": ((bins.cumsum(1) < 0.5).sum(1) + 0.5) / self.config.bins,
            "bin_probability": bins.max(1),
        }
        if self.config.anchor_weight:
            guesses, anchors = np.split(found["anchors"], [len(each.sheet.queries)])
            ends = each.centres + each.half_width
            columns["anchored_position"] = np.interp(guesses, np.r_[0, np.sort(anchors), 1], np.r_[0, ends, 1])
        return columns


def _alike(distributions: Array, size: int, rng: np.random.Generator | None) -> Iterator[Array]:
    """Groups of rows: each time one row, with the free rows whose distributions overlap its own the most."""
    overlap = np.sqrt(distributions) @ np.sqrt(distributions).T
    np.fill_diagonal(overlap, np.inf)
    by_peak = np.argsort(distributions.argmax(1), kind="stable")
    free = rng.permutation(by_peak) if rng else by_peak
    while len(free):
        members = free[np.argsort(-overlap[free[0], free], kind="stable")[:size]]
        yield np.sort(members)
        free = free[~np.isin(free, members)]


def _waves(positions: Tensor) -> Tensor:
    angles = positions[:, None] * torch.pi * 2.0 ** torch.arange(-1, WAVES - 1, device=positions.device)
    return torch.cat([angles.sin(), angles.cos()], 1)


def _silent(layer: nn.Linear) -> nn.Linear:
    """Zeroed, so that training starts from the pretrained model and the earlier stage as they are."""
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer
