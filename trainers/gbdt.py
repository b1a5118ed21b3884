"""Fits LightGBM and CatBoost to correct a baseline, by a softmax over each query's rows or by L1 loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from rankstack.core.arrays import Array, Segments
from rankstack.core.errors import UserError
from rankstack.core.settings import Settings, Share

LIGHTGBM_LAST_LINE = "pandas_categorical:null"


@dataclass(frozen=True)
class Rows:
    features: Array
    baseline: Array
    target: Array  # for ranking, a distribution over each query's rows
    weight: Array
    query: Array | None  # set for ranking
    group: Array

    def select(self, keep: Array) -> Self:
        return replace(self, **{name: values[keep] for name, values in vars(self).items() if values is not None})


class Library(Settings):
    suffix: ClassVar[str]

    weight: PositiveFloat = 1.0
    """Its share of the mix."""
    rounds: PositiveInt = 200
    rate: PositiveFloat = 0.03
    params: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies defaults
    """More of the library's own parameters."""

    def fit(self, rows: Rows, seed: int, path: Path) -> Array:
        """Save a model at `path`, and return each feature's importance."""
        raise NotImplementedError

    def load(self, path: Path) -> Any:
        """A model whose `predict` gives the correction to the baseline."""
        raise NotImplementedError


class LightGBM(Library):
    suffix = ".txt"

    leaves: PositiveInt = 12
    min_leaf_rows: PositiveInt = 50
    feature_share: Share = 0.5

    def fit(self, rows: Rows, seed: int, path: Path) -> Array:
        import lightgbm

        params = {
            "objective": "l1" if rows.query is None else _softmax_objective(rows, Segments(rows.query)),
            "learning_rate": self.rate,
            "num_leaves": self.leaves,
            "min_data_in_leaf": self.min_leaf_rows,
            "feature_fraction": self.feature_share,
            "lambda_l2": 10,
            "feature_pre_filter": False,
            "seed": seed,
            "deterministic": True,
            "force_col_wise": True,
            "verbosity": -1,
        }
        dataset = lightgbm.Dataset(rows.features, rows.target, weight=rows.weight, init_score=rows.baseline)
        try:
            booster = lightgbm.train(params | self.params, dataset, self.rounds)
        except (lightgbm.basic.LightGBMError, ValueError) as error:
            raise UserError(f"LightGBM refused to train: {error}") from None
        path.write_text(booster.model_to_string(), encoding="utf-8")
        return np.asarray(booster.feature_importance("gain"))

    def load(self, path: Path) -> Any:
        import lightgbm

        text = path.read_text(encoding="utf-8", errors="replace")
        # LightGBM's parser trusts the file's own offsets, and crashes the process on one that was cut.
        if "\0" in text or not text.rstrip().endswith(LIGHTGBM_LAST_LINE):
            raise _damaged(path)
        return lightgbm.Booster(model_str=text)


class CatBoost(Library):
    suffix = ".cbm"

    depth: PositiveInt = 6

    def fit(self, rows: Rows, seed: int, path: Path) -> Array:
        import catboost

        params = {
            "loss_function": "MAE" if rows.query is None else "QuerySoftMax",
            "iterations": self.rounds,
            "learning_rate": self.rate,
            "depth": self.depth,
            "border_count": 64,
            "random_seed": seed,
            "allow_writing_files": False,
            "logging_level": "Silent",
        }
        weights = {"weight": rows.weight} if rows.query is None else {"group_weight": rows.weight}
        pool = catboost.Pool(rows.features, rows.target, group_id=rows.query, baseline=rows.baseline, **weights)
        try:
            model = catboost.CatBoost(params | self.params).fit(pool)
        except catboost.CatBoostError as error:
            raise UserError(f"CatBoost refused to train: {error}") from None
        model.save_model(str(path))
        return np.asarray(model.get_feature_importance(pool, type="PredictionValuesChange"))

    def load(self, path: Path) -> Any:
        import catboost

        try:
            return catboost.CatBoost().load_model(str(path))
        except catboost.CatBoostError:
            raise _damaged(path) from None


def fit_trees(libraries: Mapping[str, Library], rows: Rows, seed: int, folder: Path, label: str) -> Array:
    """Save each library's model in `folder` under the `label`, and return each feature's weighted importance."""
    importances = []
    for name, library in libraries.items():
        gains = library.fit(rows, seed, folder / f"{name}-{label}{library.suffix}")
        importances.append(library.weight * gains / (gains.sum() or 1))
    return np.asarray(np.sum(importances, 0))


def load_trees(libraries: Mapping[str, Library], folder: Path, label: str) -> Callable[[Array], Any]:
    """From features, the correction of all the libraries together."""
    total = sum(each.weight for each in libraries.values())
    models = [
        (each.weight / total, each.load(folder / f"{name}-{label}{each.suffix}")) for name, each in libraries.items()
    ]
    return lambda features: sum(weight * model.predict(features) for weight, model in models)


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is damaged. Copy the whole folder, or run the recipe again.")


def _softmax_objective(rows: Rows, segments: Segments) -> Any:
    """Unlike LambdaRank's, these scores are log-probabilities, so they mix and decode as every stage's do."""

    def gradients(logits: Array, _: object) -> tuple[Array, Array]:
        probability = segments.softmax(logits)
        return rows.weight * (probability - rows.target), rows.weight * probability * (1 - probability)

    return gradients
