import ir_measures
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rankstack
from rankstack import UserError
from rankstack.artifacts.submission import id_columns, write_submission
from rankstack.core.metrics import pooled
from rankstack.stages.common.shortlist import merge
from rankstack.testing import random_scores
from tests.support.building import task
from tests.support.planted import write_retrieval
from tests.support.reference_metrics import reference_measure

WORDS = {"words": {"kind": "lexical", "method": "bm25"}}


def judged(folder, run_file, name):
    labels = pd.read_csv(folder / "labels.csv").rename(columns={"item_id": "doc_id"})
    measure = reference_measure(name.replace("MAP", "AP").replace("Recall", "R"))
    return measure.calc_aggregate(labels, ir_measures.read_trec_run(str(run_file)))


@pytest.mark.parametrize("metric", ["nDCG@10", "nDCG@2", "MAP@12", "MAP@2", "Recall@5", "MRR@3", "Precision@4"])
@pytest.mark.parametrize("depth", [100, 12])
def test_metrics_equal_ir_measures_on_the_written_run_file(planted, tmp_path, metric, depth):
    plugin, folder = task("retrieval", metric=metric, depth=depth), planted["retrieval"]
    data = plugin.read_train(folder).labelled()
    earlier = random_scores(data)
    scores = merge(earlier, earlier.top(4).pairs[["query", "item"]].assign(score=-9.0))  # ties, and two scales
    write_submission(plugin, [(data, scores)], folder, tmp_path / "run.trec")
    measured = plugin.measure(data, scores).rename(columns={"value": metric})
    for name in measured.columns.drop("weight"):
        assert pooled(measured, name) == pytest.approx(judged(folder, tmp_path / "run.trec", name), abs=1e-6)


def test_a_runs_figures_are_those_of_its_run_file(run, tiny, tmp_path):
    data = write_retrieval(tmp_path / "data")
    pd.read_csv(data / "queries.csv")[:150].to_csv(data / "test.csv", index=False)
    frozen = {"kind": "two_tower", "backbone": {"model": tiny["bert"]}, "train": None}
    result = run({"frozen": frozen}, task="retrieval", data=str(data), split={"folds": 3})
    for name, value in {"nDCG@10": result.metric, **result.metrics["stages"]["frozen"]["also"]}.items():
        assert value == pytest.approx(judged(data, result.submission, name), abs=1e-6)


def test_every_layout_gives_the_same_run_file(run, planted, tmp_path):
    expected = run(WORDS, task="retrieval").submission.read_text()
    queries, items, labels = (
        pd.read_csv(planted["retrieval"] / f"{name}.csv") for name in ("queries", "items", "labels")
    )
    for name in ("beir/qrels", "mixed"):
        (tmp_path / name).mkdir(parents=True)
    for name, table in {
        "queries": queries.assign(metadata=[{}] * len(queries)),
        "corpus": items.assign(title=""),
    }.items():
        table.rename(columns={"id": "_id"}).to_json(f"beir/{name}.jsonl", orient="records", lines=True)
    qrels = labels.set_axis(["query-id", "corpus-id", "score"], axis=1)
    qrels.to_csv("beir/qrels/train.tsv", sep="\t", index=False)
    qrels[:8].assign(**{"query-id": queries["id"][150:].to_numpy()}).to_csv(
        "beir/qrels/test.tsv", sep="\t", index=False
    )
    queries[::-1].to_parquet("mixed/queries.parquet", index=False)
    items.to_json("mixed/items.JSONL", orient="records", lines=True)
    pd.concat([labels, labels[:3]]).to_csv("mixed/labels.csv", sep=";", index=False, encoding="utf-8-sig")
    for name in ("beir", "mixed"):
        result = run(WORDS, task="retrieval", data=name)
        assert result.submission.read_text() == expected
    own_test = task("retrieval", test_split="train").read_test(tmp_path / "beir").queries["id"]
    assert not own_test.isin(labels["query_id"]).any()
    (tmp_path / "mixed" / "labels.csv").unlink()
    assert rankstack.predict(result.folder, data="mixed").submission["query_id"].nunique() == 158


def test_queries_with_one_text_stay_in_one_fold(tmp_path):
    write_retrieval(tmp_path)
    (tmp_path / "queries.csv").write_text((tmp_path / "queries.csv").read_text() + "a,Same  words\nb,same words\n")
    groups = task("retrieval").read_train(tmp_path).queries.set_index("id")["group"]
    assert groups["a"] == groups["b"] != groups["q0"]


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("labels.csv", "q0,d999,1", r"labels\.csv, row \d+: item_id 'd999' is not among the items"),
        ("labels.csv", "q999,d0,1", "is not among the queries"),
        ("labels.csv", "q1,d29,5\nq1,d29,6", "has two grades"),
        ("labels.csv", "q1,d0,high", "is not a number"),
        ("items.csv", "d0,again", "appears twice"),
        ("items.csv", "d 99,spaced", "holds a space"),
        ("items.jsonl", "{}", r"has both items\.csv and items\.jsonl"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, name, line, message):
    with (write_retrieval(tmp_path) / name).open("a") as file:
        file.write(line + "\n")
    with pytest.raises(UserError, match=message):
        task("retrieval").read_train(tmp_path)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["eedi", "retrieval"]), st.integers(0, 2**31), st.integers(1, 40))
def test_a_decoded_ranking_lists_each_querys_best_items_once_and_in_order(planted, name, seed, listed):
    data = task(name).read_test(planted[name])
    scores = random_scores(data, seed).top(listed)
    rows = task(name).decode(data, scores)
    found = rows.groupby(rows.columns[0])[rows.columns[1]].agg(" ".join).str.split()
    listed = pd.DataFrame(id_columns(data, scores.top(25 if name == "eedi" else 100)))
    expected = listed.groupby("query_id")["item_id"].agg(list)
    assert found.to_dict() == expected.to_dict()
    assert set(found.index) == set(data.queries["id"])


def test_grades_under_another_name_half_an_emoji_and_a_folder_called_sample(run, tmp_path):
    folder = write_retrieval(tmp_path / "sample")
    expected = task("retrieval").read_train(folder).labels
    (folder / "labels.csv").write_text((folder / "labels.csv").read_text().replace("relevance", "Label"))
    assert task("retrieval").read_train(folder).labels.equals(expected)
    (folder / "test.jsonl").write_text(r'{"id": "1,000", "text": "baba \ud83d"}')
    assert run(WORDS, task="retrieval", data="./sample").submission.read_text().startswith("1,000 Q0 d0 1 ")
