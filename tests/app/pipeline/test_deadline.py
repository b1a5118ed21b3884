import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import rankstack
from rankstack import UserError
from rankstack.artifacts.saved_run import SavedRun
from rankstack.distributed.child import OutOfTimeError
from rankstack.pipeline import deadline
from rankstack.stages.gbdt import GbdtModel


def rows(prediction):
    return prediction.submission.set_index("QuestionId_Answer")["MisconceptionId"]


@pytest.fixture
def predict(run, cascade, planted):
    folder = run(cascade, "submit=fusion").folder
    return lambda *overrides: rankstack.predict(folder, *overrides, data=planted["eedi"], output="out.csv")


@pytest.mark.parametrize("seconds_a_query", [0.1, 1, 3, 20])
@pytest.mark.parametrize("slowdown", [1, 1.8])
def test_rounds_go_down_the_queue_and_use_the_time_without_overrunning(seconds_a_query, slowdown):
    queue = pd.DataFrame({"size": np.random.default_rng(0).integers(1, 4, 20_000)})
    now, done = 0.0, []
    for chosen in deadline.rounds(queue, stop=3600, longest=180, clock=lambda: now):  # noqa: B023
        now += chosen["size"].sum() * seconds_a_query * (slowdown if now > 1000 else 1)
        done += list(chosen.index)
    assert done == list(range(len(done)))
    assert 3600 - 3 * seconds_a_query * slowdown <= now <= 3600


def test_with_ample_time_the_submission_is_the_one_without_a_budget(predict):
    plain, paced = predict(), predict("time_budget=9h")
    pd.testing.assert_frame_equal(paced.submission, plain.submission)
    assert paced.reranked == plain.reranked == {"rerank": 18, "fusion": 18}


def test_the_least_certain_are_reranked_and_the_rest_keep_the_last_answer(predict, monkeypatch, tmp_path):
    stages = json.loads(next(tmp_path.glob("runs/*/metrics.json")).read_text())["stages"]
    earlier = max(["recall", "lexical"], key=lambda name: stages[name]["metric"])
    full, recalled, real = rows(predict()), rows(predict(f"submit={earlier}")), deadline.rounds
    monkeypatch.setattr(deadline, "rounds", lambda queue, *rest: [queue[:2]] if len(queue) == 6 else real(queue, *rest))
    paced = predict("time_budget=9h")

    best = pd.read_parquet(next(tmp_path.glob("runs/*/scores/recall/test"))).groupby("query_id")["probability"].max()
    doubtful = best.groupby(best.index.str[:-2]).mean().nsmallest(2).index
    reached = full.index.str[:-2].isin(doubtful)
    assert not full[~reached].equals(recalled[~reached])
    assert rows(paced).equals(full.where(reached, recalled))
    assert str(paced).count("6 (33%)") == 2


def test_fold_models_that_reach_different_queries_are_averaged(run, cascade, planted, monkeypatch):
    stages = {"lexical": cascade["lexical"], "rerank": cascade["rerank"] | {"kind": "context", "input": "lexical"}}
    folder, reaches = run(stages, "submit=rerank", split={"folds": 2}).folder, iter([3, 0])
    monkeypatch.setattr(deadline, "rounds", lambda queue, *_: [queue[: next(reaches)]])
    paced = rankstack.predict(folder, data=planted["eedi"], time_budget="9h")
    assert (paced.stage, paced.reranked, len(paced.submission)) == ("rerank", {"rerank": 9}, 18)


def test_a_budget_too_small_for_anything_still_gives_the_first_ranking(predict):
    late = predict("time_budget=0.001")
    assert late.stage == "lexical"
    assert rows(late).equals(rows(predict("submit=lexical")))


def test_a_later_stages_crash_leaves_the_earlier_submission(predict, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(GbdtModel, "__call__", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        predict("time_budget=1h")
    assert "STAGE 'fusion' FAILED" in capsys.readouterr().err
    assert pd.read_csv(tmp_path / "out.csv")["MisconceptionId"].str.split().map(len).tolist() == [25] * 18


def test_a_failed_stage_costs_only_those_that_depend_on_it(run, cascade, planted, monkeypatch, tmp_path, capsys):
    reranker = cascade["rerank"] | {"input": "lexical"}
    stages = {"lexical": cascade["lexical"], "broken": reranker, "after": reranker | {"input": "broken"}}
    stages |= {"healthy": reranker, "both": {"kind": "blend", "inputs": ["after", "healthy"]}}
    folder, real, tried = run(stages, "submit=both").folder, deadline.DeadlineScoring.load, []

    def load(self, stage, fitted):
        tried.append(stage.name)
        if stage.name == "broken":
            raise UserError("it won't start.")
        return real(self, stage, fitted)

    expected = rankstack.predict(folder, "submit=healthy", data=planted["eedi"], output="healthy.csv").path
    metrics = SavedRun(folder).metrics()
    metrics["stages"]["healthy"]["metric"] = 1
    monkeypatch.setattr(SavedRun, "metrics", lambda _: metrics)
    monkeypatch.setattr(deadline.DeadlineScoring, "load", load)
    with pytest.raises(UserError, match="won't start"):
        rankstack.predict(folder, data=planted["eedi"], time_budget="1h", output="out.csv")
    assert tried == ["lexical", "broken", "healthy"]
    assert "depends on it: after, both." in capsys.readouterr().err
    assert (tmp_path / "out.csv").read_text() == expected.read_text()


@pytest.mark.parametrize(("later_gain", "reached"), [(0.2, (0.5, 0.5)), (0.05, (0.8, 0.2)), (0, (1, 0))])
def test_two_rerankers_share_the_time_by_their_gains(run, cascade, planted, monkeypatch, later_gain, reached):
    first = cascade["rerank"] | {"input": "lexical"}
    stages = {"lexical": cascade["lexical"], "first": first, "second": first | {"input": "first"}}
    folder, clock = run(stages, "submit=second").folder, SimpleNamespace(now=1.0)
    metrics = SavedRun(folder).metrics()
    for name, metric in {"lexical": 0.3, "first": 0.4, "second": 0.4 + later_gain}.items():
        metrics["stages"][name] |= {"metric": metric, "scoring_seconds": 7}

    def load(self, stage, fitted):
        """On a machine where a reranker takes a minute a query."""
        model = stage.load(fitted.folder(), self.runtime)

        def slow(shard):
            clock.now += 60 * len(shard.data.queries)
            if clock.now > self.replicas.deadline:  # where a child process would have been stopped
                clock.now = self.replicas.deadline
                raise OutOfTimeError
            return model(shard)

        return slow if stage.backbone else model

    monkeypatch.setattr(SavedRun, "metrics", lambda _: metrics)
    monkeypatch.setattr(deadline.DeadlineScoring, "load", load)
    monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(deadline, "rounds", partial(deadline.rounds, clock=lambda: clock.now))
    paced = rankstack.predict(folder, data=planted["eedi"], rehearse=60, started=1.0, time_budget=60 * 65)
    shares = [paced.reranked[name] / paced.queries for name in ("first", "second")]
    assert shares == pytest.approx(reached, abs=0.07)
    assert clock.now <= 60 * 65


def test_a_rehearsal_scores_training_rows_and_a_budget_must_be_a_time(predict):
    assert predict("rehearse=60").queries == 60
    for budget in ("soon", "0", "-5min"):
        with pytest.raises(UserError, match="time_budget"):
            predict(f"time_budget={budget}")
