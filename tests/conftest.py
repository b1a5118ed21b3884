import os

# Tiny models gain nothing from more threads, and the tests themselves run in parallel.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import hypothesis
import pytest
import yaml

import rankstack
from rankstack.trainers.negatives import Sampler
from tests.support.planted import WRITERS
from tests.support.tiny import save_tiny

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKSTACK_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model, by its architecture."""

    class Models(dict):
        def __missing__(self, kind):
            return self.setdefault(kind, save_tiny(kind, tmp_path_factory.mktemp(kind)))

    return Models()


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """A data folder for each task. Tests that change data write their own."""
    return {name: write(tmp_path_factory.mktemp(name)) for name, write in WRITERS.items()}


@pytest.fixture
def recipe(tmp_path, planted):
    """Writes a recipe file from its stages and other settings."""

    def write(stages, task="eedi", **settings):
        values = {"task": task, "data": str(planted[task]), "profile": "cpu", "split": {"folds": 3, "holdout": True}}
        path = tmp_path / "recipe.yaml"
        path.write_text(yaml.safe_dump(values | settings | {"stages": stages}, sort_keys=False))
        return path

    return write


@pytest.fixture
def run(recipe):
    """Runs such a recipe under overrides."""
    return lambda stages, *overrides, **settings: rankstack.run(recipe(stages, **settings), *overrides)


@pytest.fixture
def cascade(tiny):
    """Recall, rerank and fusion."""
    backbone = {"model": tiny["bert"]}
    return {
        "lexical": {"kind": "lexical"},
        "recall": {"kind": "two_tower", "backbone": backbone, "train": {"epochs": 3, "rate": 3e-3, "evals": 1}},
        "rerank": {
            "kind": "pairwise",
            "input": "recall",
            "backbone": backbone,
            "train_depth": 4,
            "train": {"evals": 0},
        },
        "fusion": {
            "kind": "gbdt",
            "inputs": ["rerank", "recall", "lexical"],
            "lightgbm": {"rounds": 10, "min_leaf_rows": 5},
            "catboost": {"rounds": 5, "depth": 2},
        },
    }


@pytest.fixture
def trained_on(monkeypatch):
    """The set that each neural model was given, in order."""
    seen, real = [], Sampler.__init__

    def spy(self, shard, *rest, **named):
        seen.append(shard.data)
        real(self, shard, *rest, **named)

    monkeypatch.setattr(Sampler, "__init__", spy)
    return seen
