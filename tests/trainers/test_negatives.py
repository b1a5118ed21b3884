import numpy as np
import pandas as pd
import pytest

from rankstack import UserError
from rankstack.core.scores import Scores
from rankstack.core.shard import Shard
from rankstack.heads.losses import LambdaLoss
from rankstack.trainers.config import TrainConfig
from rankstack.trainers.negatives import Negatives, Sampler, Teacher
from rankstack.trainers.vetoes import vetoed_pairs
from tests.support.building import catalogue_set, key, scores_from, shard_of

DATA = catalogue_set(["a", "b"], list("abcdefgh"), [(0, 2), (1, 4)])
QUERY, ITEMS = key(DATA, "q0"), [key(DATA, f"i{n}") for n in range(8)]
RANKING = scores_from({query: {item: 0.5 ** (n + 1) for n, item in enumerate(ITEMS)} for query in (0, 1)})


def slates(count, teacher=None, **negatives):
    sampler = Sampler(Shard(DATA, {"earlier": RANKING}), Negatives(**negatives), count, teacher)
    return sampler.batch(np.full(200, QUERY), np.random.default_rng(0)).slates


def drawn(count, **negatives):
    found = slates(count, **negatives)
    assert all(slate.items[0] == ITEMS[2] and len(set(slate.items)) == len(slate.items) for slate in found)
    return [ITEMS.index(item) for slate in found for item in slate.items[1:]]


def test_negatives_come_afresh_from_the_rank_window_and_are_never_the_answer():
    assert set(drawn(2, stage="earlier", skip=1, depth=6)) == {1, 3, 4, 5}
    assert set(drawn(2)) == {0, 1, 3, 4, 5, 6, 7}


def test_the_answer_is_put_in_when_the_window_misses_it():
    assert set(drawn(5, stage="earlier", depth=2)) == {0, 1}


@pytest.mark.parametrize("stage", ["earlier", None])
def test_only_labels_with_a_positive_serve_as_negatives(stage):
    assert set(drawn(3, stage=stage, labelled_only=True)) == {4}


def test_weighted_draws_follow_the_probabilities():
    assert drawn(1, stage="earlier", weighted=True).count(0) / 200 == pytest.approx(0.57, abs=0.08)


def test_the_target_mixes_the_label_with_the_teacher():
    slate = slates(2, Teacher(stage="earlier", weight=0.25), stage="earlier", depth=2)[0]
    np.testing.assert_allclose(slate.target, 0.75 * np.array([1, 0, 0]) + 0.25 * np.array([1, 4, 2]) / 7, rtol=1e-6)


def epoch(sampler, by_siblings=False):
    steps = TrainConfig(batch_size=4).steps(sampler.units(by_siblings), np.ones(len(sampler.rows)), seed=0)
    return [sampler.batch(step, np.random.default_rng(0)).slates for step in steps]


MANY = catalogue_set(["a", "b"], [str(n) for n in range(50)], [*((0, n) for n in range(39)), (1, 0)])


@pytest.mark.parametrize(
    ("loss", "by_siblings", "steps"), [(None, False, 10), (None, True, 10), (LambdaLoss(), False, 1)]
)
def test_an_epoch_lists_every_positive_once(loss, by_siblings, steps):
    found = epoch(Sampler(Shard(MANY), Negatives(), 3, None, loss=loss), by_siblings)
    listed = [(slate.query, item) for step in found for slate in step for item in slate.items[slate.relevance > 0]]
    assert sorted(listed) == sorted(zip(MANY.labels["query"], MANY.labels["item"], strict=True))
    assert len(found) == steps


@pytest.mark.parametrize("settings", [{"positives": "one"}, {"positive_first": False}])
def test_otherwise_a_query_comes_once(settings):
    (step,) = epoch(Sampler(Shard(MANY), Negatives(), 3, None, **settings))
    assert [slate.query for slate in step] == [0, 1]


@pytest.mark.parametrize("task", ["eedi", "ai4code"])
def test_with_one_positive_a_query_both_ways_train_alike(planted, task):
    shard = shard_of(task, planted[task])
    samplers = [Sampler(shard, Negatives(stage="earlier"), 3, None, positives=each) for each in ("all", "one")]
    every, one = ([[slate.items.tolist() for slate in step] for step in epoch(each, True)] for each in samplers)
    assert every == one
    np.testing.assert_array_equal(samplers[0].units(by_siblings=True), shard.data.queries["siblings"])


def test_a_margin_vetoes_what_scores_near_or_over_the_positive():
    assert set(drawn(7, stage="earlier", margin=0)) == {3, 4, 5, 6, 7}
    assert set(drawn(7, stage="earlier", margin=1)) == {4, 5, 6, 7}  # each rank costs 0.69
    assert set(drawn(7, stage="earlier", margin=-1)) == {1, 3, 4, 5, 6, 7}


@pytest.mark.parametrize("stage", ["earlier", None])
def test_a_teacher_can_veto_and_teach_nothing(stage):
    found = slates(7, Teacher(stage="earlier", weight=0, veto_margin=0), stage=stage)
    assert all(set(slate.items) == set(ITEMS[2:]) and slate.target[0] == 1 for slate in found)
    assert set(found[0].positives) == set(ITEMS[:3])  # nor are they in-batch negatives


def test_a_stage_vetoes_only_by_what_it_scored_itself():
    def vetoed(rescored):
        pairs = RANKING.pairs.assign(rescored=RANKING.pairs["item"].isin([ITEMS[n] for n in rescored]))
        found = vetoed_pairs(DATA, Scores(pairs, RANKING.outputs), margin=0)
        return found["item"][found["query"] == QUERY].tolist()

    assert vetoed([1, 2, 3]) == [ITEMS[1]]
    assert vetoed([0, 1]) == []


def test_a_run_lists_the_suspected_labels_of_its_training_rows(run, cascade, planted):
    teacher = {"stage": "lexical", "weight": 0, "veto_margin": 0.05}
    recall = cascade["recall"] | {"loss": "bce", "train": {"evals": 0, "teacher": teacher}}
    stages = {"lexical": cascade["lexical"], "recall": recall}
    result = run(stages, task="retrieval")
    listed = pd.read_csv(result.folder / "models/recall/0/suspected_labels.csv")
    assert result.metrics["stages"]["recall"]["reports"][0]["vetoed_pairs"] == len(listed) > 0
    leads = (listed["score"] - listed["positive_score"]).to_numpy()
    assert (leads > -0.05).all() and (np.diff(leads) < 1e-6).all()
    assert listed.merge(pd.read_csv(planted["retrieval"] / "labels.csv").query("relevance > 0")).empty
    assert 0 not in set(listed.merge(pd.read_csv(result.folder / "folds.csv"))["fold"])
    with pytest.raises(UserError, match=r"Set train\.negatives\.stage"):
        run(stages, "stages.recall.train.negatives.margin=0")
    with pytest.raises(UserError, match="takes no veto"):
        run(stages | {"grid": {"kind": "grid", "input": "lexical", "train": {"negatives": {"margin": 0}}}})
