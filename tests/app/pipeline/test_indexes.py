import pandas as pd
import pytest

import rankstack
from rankstack.heads.two_tower import TwoTower
from tests.support.planted import write_retrieval


@pytest.fixture
def encoded(monkeypatch):
    """How many items each call encodes."""
    counts, real = [], TwoTower.embed

    def embed(self, data, side):
        counts.extend([len(data.items)] * (side == "item"))
        return real(self, data, side)

    monkeypatch.setattr(TwoTower, "embed", embed)
    return counts


@pytest.fixture
def recall(tiny):
    return {"kind": "two_tower", "backbone": {"model": tiny["bert"]}, "train": {"evals": 0}}


def test_a_run_saves_the_vectors_that_it_has_and_nothing_encodes_them_again(run, recall, encoded, planted):
    settings = {"task": "retrieval", "split": {"folds": 2}}
    run({"recall": recall}, **settings)
    assert encoded == [30] * 4  # each fold's model, to validate and to test
    encoded.clear()
    result = run({"recall": recall}, "output=cached", **settings)
    assert len(rankstack.load(result).rank(["koko", "baba"])) == 20
    assert rankstack.predict(result, data=planted["retrieval"]).path.read_text() == result.submission.read_text()
    assert encoded == []


def test_a_run_with_no_test_set_has_them_too(run, recall, encoded, tmp_path):
    data = write_retrieval(tmp_path / "data")
    pd.read_csv(data / "queries.csv")[:150].to_csv(data / "queries.csv", index=False)
    result = run({"recall": recall | {"train": None}}, task="retrieval", data="data")
    rankstack.load(result).rank("koko")
    assert (result.submission, encoded) == (None, [30])


def test_a_stage_that_starts_from_a_saved_model_ignores_its_vectors(run, recall):
    model = run({"recall": recall}, "output=first", task="retrieval").folder / "models/recall/0"
    stages = {"recall": recall | {"train": None, "init_from": str(model), "query": "{text}", "item": "kuku {text}"}}
    best = rankstack.load(run(stages, task="retrieval")).rank("kuku baba").iloc[0]
    assert (best["text"], best["score"]) == ("baba", pytest.approx(1, abs=1e-5))


@pytest.mark.slow
def test_replicas_save_them_too(run, recall, encoded):
    result = run({"recall": recall | {"train": None}}, "runtime.processes=2", task="retrieval")
    assert len(rankstack.load(result).rank("koko")) == 10
    assert encoded == []
