"""What every reranker does around its scores: choose what to rescore, and merge without losing an item."""

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array, Segments
from rankstack.core.scores import PAIR_TYPES, Scores
from rankstack.heads.base import Slate
from rankstack.stages.base import RerankConfig


def shortlist(earlier: Scores, config: RerankConfig) -> Array:
    """A mask of the pairs to rescore: the best items of each query that the earlier stage is unsure of."""
    gate = config.train_gate if config.gate is None else config.gate
    unsure = (earlier.segments.max(earlier.pairs["probability"].to_numpy()) < gate) | (gate == 1)
    return np.asarray(earlier.segments.spread(unsure) & (earlier.ranks <= (config.depth or config.train_depth)))


def slates_of(pairs: pd.DataFrame) -> list[Slate]:
    queries, items, prior = (pairs[name].to_numpy() for name in ("query", "item", "probability"))
    return [Slate(int(queries[rows.start]), items[rows], prior[rows]) for rows in Segments(queries).slices()]


def merge(earlier: Scores, rescored: pd.DataFrame | None = None, outputs: pd.DataFrame | None = None) -> Scores:
    """Put the rescored pairs first, and share out their earlier probability by a softmax of their scores.

    The other items keep their order, score and probability, and an untouched query keeps its position.
    """
    pairs = earlier.passed_on().pairs
    order = np.arange(len(pairs))
    if rescored is not None and len(rescored):
        rescored = rescored.set_axis(earlier.find(rescored["query"], rescored["item"])).sort_index()
        segments, logits = Segments(rescored["query"].to_numpy()), rescored["score"].to_numpy(np.float32)
        mass = segments.spread(segments.sum(pairs["probability"].to_numpy()[rescored.index]))
        probability = (mass * segments.softmax(logits)).astype(np.float32)
        pairs.loc[rescored.index, "score"] = logits
        pairs.loc[rescored.index, "probability"] = probability
        pairs.loc[rescored.index, "rescored"] = True
        pairs = pairs.join(rescored.drop(columns=list(PAIR_TYPES), errors="ignore").astype(np.float32))
        order = np.lexsort((np.where(pairs["rescored"], -pairs["score"], np.inf), pairs["query"]))

    merged = Scores.listed(pairs, order)
    outputs = pd.DataFrame(index=merged.outputs.index) if outputs is None else outputs.reindex(merged.outputs.index)
    if "position" in earlier.outputs:
        kept = earlier.outputs["position"].where(earlier.segments.sum(pairs["rescored"].to_numpy()) == 0)
        outputs["position"] = outputs["position"].fillna(kept) if "position" in outputs else kept
    return merged.with_outputs(outputs)
