"""Fuses earlier stages with gradient-boosted trees."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, PositiveInt, model_validator

from rankstack.backbones.runtime import Runtime
from rankstack.core.arrays import Array, Segments
from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError
from rankstack.core.files import read_json, write_json
from rankstack.core.progress import progress
from rankstack.core.scores import Scores
from rankstack.core.shard import Shard
from rankstack.core.significance import capped
from rankstack.core.spreadsheets import write_csv
from rankstack.core.templates import Template
from rankstack.stages.base import REPORT, TRAIN, FusionStage, Job, Model, RerankConfig, Templates
from rankstack.stages.common.gbdt_features import length_features, pair_features, query_features
from rankstack.stages.common.shortlist import merge, shortlist
from rankstack.trainers.folds import assign_folds
from rankstack.trainers.gbdt import CatBoost, Library, LightGBM, Rows, fit_trees, load_trees
from rankstack.trainers.linear import Candidates
from rankstack.trainers.shrinkage import supported_scale

MANIFEST, IMPORTANCES = "gbdt.json", "importances.csv"


class GbdtConfig(RerankConfig):
    inputs: Annotated[list[str], Field(min_length=1)]
    """The stages to take features from. The first supplies the candidates, or the position to correct."""
    target: Literal["rank", "position"] = "rank"
    """`rank` has a row a candidate. `position` has a row a query, with L1 loss, for ordered pools."""
    lengths: list[str] = Field(default_factory=list)
    """Text fields whose lengths are features too. For `position`, only the query's count."""
    lightgbm: LightGBM | None = LightGBM()
    catboost: CatBoost | None = None
    inner_folds: Annotated[int, Field(ge=2)] = 5
    """Under a single hold-out, it cross-validates inside the held-out rows with this many folds."""
    shrink: bool = True
    """Scale the correction down by how little cross-validation supports it, to nothing if it could be chance."""
    max_rows: PositiveInt = 3_000_000
    """Beyond this, it trains on a sample of the queries."""

    @model_validator(mode="after")
    def _has_a_library(self) -> Self:
        if not self.libraries:
            raise ValueError("keep at least one of lightgbm and catboost.")
        return self

    @property
    def libraries(self) -> dict[str, Library]:
        return {name: each for name, each in (("lightgbm", self.lightgbm), ("catboost", self.catboost)) if each}


class Gbdt(FusionStage[GbdtConfig]):
    """The trees correct a baseline: the first input's position, or the best product of all inputs' probabilities."""

    Config = GbdtConfig
    version = 3

    @property
    def inputs(self) -> list[str]:
        return self.config.inputs

    @property
    def training_sets(self) -> list[str]:
        return [TRAIN]

    @property
    def is_replayable(self) -> bool:
        return True

    def templates(self) -> Templates:
        return [(Template(f"{{{field}}}", "item"), ("item", "query")) for field in self.config.lengths]

    def check(self, data: RankingSet, folds: pd.Series) -> None:
        if self.config.target == "position" and "position" not in data.labels:
            raise UserError("target=position needs a task with ordered pools. Use target=rank.")

    def fit(self, job: Job, folder: Path) -> None:
        config = self.config.view(for_training=True)
        share = config.max_rows / (job.size * (config.train_depth if config.target == "rank" else 1))
        names, matrix, facts, groups = _training_table(config, job.shards(), share)
        groups = groups.drop_duplicates("group").set_index("group")["fold"]
        if groups.nunique() == 1:
            if len(groups) < 2:
                raise UserError("the hold-out has one group, too few to cross-validate. Lower split.folds.")
            groups[:] = assign_folds(groups.index.to_series(), min(config.inner_folds, len(groups)))

        mixes, scales, importances = {}, {}, []
        with progress(job.title, groups.nunique(), "folds") as bar:
            for fold in sorted(groups.unique()):
                if job.shards_without:
                    names, matrix, facts, _ = _training_table(config, job.shards_without[fold](), share)
                others = facts["group"].map(groups).to_numpy() != fold
                if not others.any():
                    raise UserError("too few positives are among the candidates. Raise train_depth.")
                rows, mixes[str(fold)] = _with_baseline(config, names, matrix[others], facts[others])
                scales[str(fold)] = supported_scale(config.libraries, rows, job.seed, job.work) if config.shrink else 1
                importances.append(fit_trees(config.libraries, rows, job.seed, folder, str(fold)))
                bar.update()
        manifest = {"features": names, "mixes": mixes, "scales": scales, "folds": groups.astype(str).to_dict()}
        write_json(folder / MANIFEST, manifest)
        write_json(folder / REPORT, {"scale": float(np.mean(list(scales.values())))})
        total = pd.Series(np.sum(importances, 0), pd.Index(names, name="feature"), name="importance")
        write_csv((total / (total.sum() or 1)).sort_values(ascending=False).reset_index(), folder / IMPORTANCES)

    def load(self, folder: Path, runtime: Runtime) -> Model:
        return GbdtModel(self.config, folder)


class GbdtModel(Model):
    def __init__(self, config: GbdtConfig, folder: Path) -> None:
        self.config = config
        manifest = read_json(folder / MANIFEST)
        self.names, self.mixes, self.fold_of = manifest["features"], manifest["mixes"], manifest["folds"]
        self.scales = manifest.get("scales", dict.fromkeys(self.mixes, 1))  # format 1 has none
        self.trees = {fold: load_trees(config.libraries, folder, fold) for fold in self.mixes}

    def __call__(self, shard: Shard) -> Scores:
        earlier = shard.inputs[self.config.inputs[0]]
        features, keys = _describe(self.config, shard)
        if keys.empty:
            return earlier.passed_on()
        matrix = features.reindex(columns=self.names).to_numpy(np.float32)
        # A training row is scored by the model that left its group out; any other row by all of them.
        groups = pd.Series(shard.data.column("query", "group", keys["query"]))
        own = groups.map(self.fold_of if shard.fold is not None else {}).to_numpy()
        predicted = np.zeros(len(keys))
        for fold, trees in self.trees.items():
            votes = np.where(pd.isna(own), 1 / len(self.trees), own == fold)
            if len(chosen := matrix[votes > 0]):
                correction = self.scales[fold] * trees(chosen)
                baseline = _baseline_columns(self.config, self.names, chosen) @ self.mixes[fold]
                predicted[votes > 0] += votes[votes > 0] * (baseline + correction)
        if self.config.target == "rank":
            return merge(earlier, keys.assign(score=predicted))
        return merge(earlier, outputs=pd.DataFrame({"position": predicted.clip(0, 1)}, index=keys["query"]))


def _describe(config: GbdtConfig, shard: Shard) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The features of each row to predict, and its query and perhaps item."""
    inputs = {name: shard.inputs[name] for name in config.inputs}
    earlier = inputs[config.inputs[0]]
    pairs = earlier.pairs.loc[shortlist(earlier, config), ["query", "item"]].reset_index(drop=True)
    if config.target == "rank":
        keys, features = pairs, pair_features(shard.data, inputs, pairs)
    else:
        keys = pairs[["query"]].drop_duplicates(ignore_index=True)
        features = query_features(shard.data, inputs).loc[keys["query"]]
    return features.assign(**length_features(shard.data, config.lengths, keys)), keys


def _training_table(
    config: GbdtConfig, shards: Iterator[Shard], share: float
) -> tuple[list[str], Array, pd.DataFrame, pd.DataFrame]:
    """The `_training_rows` of all shards, with the features as their names and a matrix."""
    described = [_training_rows(config, shard, share) for shard in shards]
    features, facts, groups = (pd.concat(tables, ignore_index=True) for tables in zip(*described, strict=True))
    del described
    return list(features), features.to_numpy(), facts, groups


def _training_rows(config: GbdtConfig, shard: Shard, share: float) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Features; each row's query, group, weight and target; and each group's fold."""
    groups = shard.data.queries[["group"]].drop_duplicates().assign(fold=shard.fold)
    if share < 1:
        shard = shard.select(shard.data.thinned(share))
    data, labels = shard.data, shard.data.labels
    features, facts = _describe(config, shard)
    facts = facts.assign(**{name: data.column("query", name, facts["query"]) for name in ("group", "weight")})
    if config.target == "position":
        return features, facts.assign(target=facts["query"].map(labels.set_index("query")["position"])), groups
    facts["target"] = data.targets(facts)
    answerable = facts["target"].notna().to_numpy()
    return features[answerable], facts[answerable], groups


def _baseline_columns(config: GbdtConfig, names: list[str], matrix: Array) -> Array:
    ranking = config.target == "rank"
    wanted = [f"{name}.log_probability" for name in config.inputs] if ranking else [f"{config.inputs[0]}.position"]
    return matrix[:, [names.index(name) for name in wanted]].astype(float)


def _with_baseline(
    config: GbdtConfig, names: list[str], matrix: Array, facts: pd.DataFrame
) -> tuple[Rows, list[float]]:
    columns, target = _baseline_columns(config, names, matrix), facts["target"].to_numpy(float)
    group = facts["group"].to_numpy()
    weight = facts["weight"].to_numpy(float)
    weight = capped(weight, group) if config.shrink else weight
    weight = weight / weight.mean()
    query = facts["query"].to_numpy() if config.target == "rank" else None
    mix = np.ones(1)
    if query is not None:
        candidates = Candidates(columns, target, weight, group, Segments(query))
        mix = candidates.shrunk_weights() if config.shrink else candidates.best_weights()
    return Rows(matrix, columns @ mix, target, weight, query, group), mix.tolist()
