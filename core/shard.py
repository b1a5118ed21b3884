"""`Shard`: what a stage is given to train on or to score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from rankstack.core.data import RankingSet
from rankstack.core.fields import Field
from rankstack.core.scores import Scores


@dataclass(frozen=True, eq=False)
class Shard:
    """Some data, and the scores that earlier stages gave it, by stage name."""

    data: RankingSet
    inputs: Mapping[str, Scores] = field(default_factory=dict)
    fold: int | None = None  # set where the rows all come from one fold of the training set
    is_training: bool = False  # whether models may have been fitted on these rows: a fold, or an added set

    @classmethod
    def of(
        cls, data: RankingSet, results: Mapping[str, Scores | Field], fold: int | None = None, is_training: bool = False
    ) -> Self:
        """From what earlier stages made of this data. Their text joins it under their names."""
        for name, result in results.items():
            data = result.added_to(data, name) if isinstance(result, Field) else data
        inputs = {name: result for name, result in results.items() if isinstance(result, Scores)}
        return cls(data, inputs, fold, is_training)

    @classmethod
    def concat(cls, shards: Sequence[Self]) -> Self:
        inputs = {name: Scores.concat([shard.inputs[name] for shard in shards]) for name in shards[0].inputs}
        data = RankingSet.concat([shard.data for shard in shards])
        return cls(data, inputs, is_training=any(shard.is_training for shard in shards))

    def select(self, keep: Any) -> Self:
        """The queries where the mask `keep` holds."""
        data = self.data.select(keep)
        inputs = {name: scores.select(data.queries.index) for name, scores in self.inputs.items()}
        return replace(self, data=data, inputs=inputs)

    def without_labels(self) -> Self:
        return replace(self, data=self.data.without_labels())
