import json

import numpy as np
import pandas as pd
import pytest

import rankstack
from rankstack import UserError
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


def test_a_rehearsal_scores_training_rows_and_a_budget_must_be_a_time(predict):
    assert predict("rehearse=60").queries == 60
    for budget in ("soon", "0", "-5min"):
        with pytest.raises(UserError, match="time_budget"):
            predict(f"time_budget={budget}")
