import gzip
import random
import shutil
from pathlib import Path

import ir_measures
import pandas as pd
import pytest
from scipy.stats import kendalltau

import rankstack
from rankstack import UserError
from tests.support.building import task
from tests.support.commands import cli
from tests.support.reference_metrics import reference_measure

METRICS = ["nDCG@10", "nDCG@3", "MAP@5", "MAP", "MRR", "Precision@5", "P@40", "Recall@7"]
QRELS, RUN = "a 0 x 1\nb 0 y 2\n", "a Q0 x 1 2 t\nb Q0 x 1 2 t\nb Q0 y 2 1 t\n"


def write(name, text):
    Path(name).write_text(text)
    return name


@pytest.fixture
def stages(tiny):
    rerank = {"kind": "pairwise", "input": "words", "backbone": {"model": tiny["qwen2"]}, "train": None}
    return {
        "blind": {"kind": "lexical", "query": "x"},
        "words": {"kind": "lexical"},
        "rerank": rerank | {"train_depth": 2, "combine": False},
    }


@pytest.mark.parametrize("seed", range(3))
def test_a_trec_run_scores_as_in_ir_measures(seed):
    """With tied scores, wrong ranks, negative grades, and queries with no ranking, no labels or no relevant item."""
    rng = random.Random(seed)
    grades = [(q, d, rng.choice([-1, 0, 1, 1, 3]) * (q > 2)) for q in range(1, 30) for d in rng.sample(range(40), 8)]
    write("qrels", "".join(f"{q} 0 d{d} {grade}\n" for q, d, grade in grades))
    lines = [f"{q} Q0 d{d} 1 {rng.randint(-4, 4) / 2} t\n" for q in range(28) for d in rng.sample(range(40), 25)]
    write("run", "".join(rng.sample(lines, len(lines))))

    result = rankstack.evaluate("run", labels="qrels", metrics=METRICS)
    for name in METRICS:
        measure = reference_measure(name)
        theirs = list(measure.iter_calc(ir_measures.read_trec_qrels("qrels"), ir_measures.read_trec_run("run")))
        ours = result.per_query.set_index("id")[name].to_dict()
        assert ours == pytest.approx({each.query_id: each.value for each in theirs})
        assert result.table[name].item() == pytest.approx(sum(each.value for each in theirs) / 29)
    assert "2 labelled queries have no ranking" in str(result)


def test_every_form_of_a_run_and_of_labels_gives_one_result():
    runs = [
        write("run.trec", RUN),
        write("marco.tsv", "a\tx\t1\nb\tx\t1\nb\ty\t2\n"),
        write("ranks.csv", "query_id;item_id;rank\nb;y;5\nb;x;0\na;x;0\n"),
        write("scores.csv", "qid,docno,score\nb,y,-2\nb,x,1e3\na,x,0\n"),
    ]
    Path("qrels.gz").write_bytes(gzip.compress(QRELS.replace("\n", "\r\n").encode("utf-8-sig")))
    for labels in (
        "qrels.gz",
        write("beir.tsv", "query-id\tcorpus-id\tscore\na\tx\t1\nb\ty\t2\n"),
        pd.DataFrame({"query_id": ["a", "b", "b"], "item_id": ["x", "y", "x"], "relevant": [True, True, False]}),
    ):
        table = rankstack.evaluate(*runs, labels=labels, metrics="MRR@10").table
        assert table["MRR@10"].tolist() == [0.75] * 4


@pytest.mark.parametrize("name", ["eedi", "ai4code", "retrieval"])
def test_each_stage_scores_as_its_own_submission_does(run, stages, name):
    labels, settings = task(name).sample / "solution.csv", {"task": name, "data": "sample"}
    whole = rankstack.evaluate(run(stages, "output=whole", **settings), labels=labels)
    assert whole.table["system"].tolist() == list(stages)
    files = [run(stages, f"submit={stage}", f"output={stage}", **settings).submission for stage in stages]
    apart = rankstack.evaluate(*files, labels=labels)
    pd.testing.assert_frame_equal(*(each.table.drop(columns=["system", "baseline"]) for each in (whole, apart)))
    assert whole.metrics[0] == task(name).metric
    assert whole.table[whole.metrics[0]].nunique() > 1


def test_the_competitions_metrics_follow_their_definitions():
    write(
        "truth.csv", "QuestionId_Answer,MisconceptionId,Usage\n1_A,0,Public\n1_B,7.0,Public\n2_A,,Ignored\n3_A,25,x\n"
    )
    deep = " ".join(map(str, range(26)))
    write("guess.csv", f"QuestionId_Answer,MisconceptionId\n1_A,0 1\n1_B,1 2 3 7\n3_A,{deep}\n9_A,1\n")
    assert rankstack.evaluate("guess.csv", labels="truth.csv").table["MAP@25"].item() == pytest.approx(1.25 / 3)

    write("truth.csv", "id,cell_order\n007,a b c d e\n1e3,a b c\n")
    write("guess.csv", "id,cell_order\n1e3,c b a\n007,b a c e d\n")
    taus = kendalltau([1, 0, 2, 4, 3], range(5)).statistic, -1
    table = rankstack.evaluate("guess.csv", labels="truth.csv").table
    assert table["Kendall tau"].item() == pytest.approx((20 * taus[0] + 6 * taus[1]) / 26)


def test_wins_losses_and_intervals_are_against_the_baseline(tmp_path):
    write("qrels", "".join(f"={n} 0 x 1\n" for n in range(40)))
    for name, right in {"old": range(10), "<new>": range(2, 35)}.items():
        write(name, "".join(f"={n} Q0 {'x' if n in right else 'y'} 1 1 t\n" for n in range(40)))
    result = rankstack.evaluate("<new>", "old", "baseline=old", labels="qrels", output="t.csv", per_query="q.csv")
    row = result.table.iloc[0]
    assert (row["wins"], row["ties"], row["losses"], row["difference"]) == (25, 13, 2, pytest.approx(23 / 40))
    assert (row["low"], row["high"]) == pytest.approx((0.385, 0.765), abs=0.01)  # as a paired t-test gives them
    pd.testing.assert_frame_equal(pd.read_csv("t.csv"), result.table)
    assert pd.read_csv("q.csv")["id"][0] == "'=0"
    assert "<td>&lt;new&gt;</td>" in result._repr_html_()
    rankstack.evaluate("old", labels="qrels", output="t.csv")
    for taken in ("q.csv", write("labels.csv", "query_id,item_id\n")):
        with pytest.raises(UserError, match="wasn't written by rankstack"):
            rankstack.evaluate("old", labels="qrels", output=taken)


@pytest.mark.parametrize(
    ("submission", "labels", "settings", "message"),
    [
        (RUN + "b Q0 y 3 0 t\n", QRELS, {}, "row 4: item_id 'y' is listed twice"),
        (RUN + "b Q0 z\n", QRELS, {}, "row 4: 3 fields"),
        (RUN + "b Q0 z 3 nan t\n", QRELS, {}, "row 4: score 'nan' is not a number"),
        ("a x 9\na y 8\n", QRELS, {}, "row 2: rank '8' doesn't count up"),
        (RUN, QRELS + "b 0 y 1\n", {}, "has two grades"),
        (RUN, "c 0 x 1\n", {}, "ranks none of the queries"),
        (RUN, "query_id,item_id\n", {}, "holds no labels"),
        (RUN, RUN, {}, "doesn't show its task"),
        (RUN, QRELS, {"metrics": "bpref"}, "unknown metric 'bpref'"),
        (RUN, QRELS, {"baseline": "guesses"}, "Did you mean 'guess'"),
        ("id,cell_order\nn,a b b\n", "id,cell_order\nn,a b c\n", {}, "exactly once"),
        ("id,cell_order\nm,a\n", "id,cell_order\nn,a\n", {}, "lacks the labelled notebook 'n'"),
        ("QuestionId_Answer,MisconceptionId\n1_A,3 3\n", "QuestionId_Answer,MisconceptionId\n1_A,3\n", {}, "twice"),
        ("QuestionId_Answer,MisconceptionId\n1_A,3\n", "QuestionId_Answer,MisconceptionId\n1_B,3\n", {}, "lacks 1"),
    ],
)
def test_bad_input_names_its_cause(submission, labels, settings, message):
    with pytest.raises(UserError, match=message):
        rankstack.evaluate(write("guess", submission), labels=write("truth", labels), **settings)


def test_only_a_task_with_pools_needs_its_data_again(run):
    for name in ("eedi", "ai4code"):
        shutil.copytree(task(name).sample, "data")
        result = run({"words": {"kind": "lexical"}}, task=name, data="data", output=f"{name}-run")
        expected = rankstack.evaluate(result, labels="data/solution.csv").table
        labels = Path("data").rename(name) / "solution.csv"
        if name == "ai4code":
            with pytest.raises(UserError, match="Give data=DIR"):
                rankstack.evaluate(result, labels=labels)
        found = rankstack.evaluate(result, labels=labels, data=name if name == "ai4code" else None).table
        pd.testing.assert_frame_equal(found, expected)
    next(Path("ai4code/test").iterdir()).unlink()
    with pytest.raises(UserError, match="not what the run scored"):
        rankstack.evaluate(result, labels=labels, data="ai4code")


@pytest.mark.slow
def test_the_command_prints_the_table():
    result = cli("evaluate", write("run", RUN), "--labels", write("qrels", QRELS), "-m", "MRR", "-m", "P@1")
    assert result.stdout.splitlines()[2].split() == ["run", "0.7500", "0.5000"]
