import ir_measures
import pandas as pd
import pytest

from rankstack import UserError
from rankstack.core.metrics import pooled
from rankstack.tasks.eedi.latex import trim_latex
from rankstack.testing import random_scores
from tests.support.building import task
from tests.support.planted import write_eedi

EEDI = task("eedi")


def edited(folder, change):
    table = pd.read_csv(write_eedi(folder) / "train.csv", dtype=str, keep_default_na=False)
    change(table)
    table.to_csv(folder / "train.csv", index=False)
    return folder


def test_the_metric_equals_trec_evals_on_the_submission():
    data = EEDI.read_train(EEDI.sample).labelled()
    scores = random_scores(data)
    qrels = {
        data.queries.at[query, "id"]: {data.items.at[item, "id"]: 1}
        for query, item, _ in data.labels.itertuples(index=False)
    }
    ranking = {
        query: {item: -rank for rank, item in enumerate(items.split())}
        for query, items in EEDI.decode(data, scores).to_numpy()
    }
    reference = ir_measures.calc_aggregate([ir_measures.AP @ 25], qrels, ranking)[ir_measures.AP @ 25]
    assert 0 < reference == pytest.approx(pooled(EEDI.measure(data, scores)))


def test_the_submission_has_25_ids_for_each_wrong_answer_only():
    data, test = EEDI.read_test(EEDI.sample), pd.read_csv(EEDI.sample / "test.csv")
    rows = EEDI.decode(data, random_scores(data)).sort_index()
    wrong = [
        f"{q}_{x}"
        for q, key in sorted(zip(test["QuestionId"], test["CorrectAnswer"], strict=True))
        for x in "ABCD"
        if x != key
    ]
    assert rows.columns.tolist() == ["QuestionId_Answer", "MisconceptionId"]
    assert rows["QuestionId_Answer"].tolist() == wrong
    assert {len(set(ids.split())) for ids in rows["MisconceptionId"]} == {25}


def test_empty_labels_are_unlabelled_and_id_0_and_odd_answers_are_real():
    data = EEDI.read_train(EEDI.sample)
    raw = pd.read_csv(EEDI.sample / "train.csv").filter(regex="^Misconception")
    assert len(data.labels) == raw.notna().sum().sum() < len(data.queries)
    assert "0" in data.column("item", "id", data.labels["item"])
    assert {"None", "007"} <= {*data.queries["answer"], *data.queries["correct"]}


def test_a_lower_case_answer_letter_changes_nothing(tmp_path, planted):
    folder = edited(tmp_path / "d", lambda table: table.update(table["CorrectAnswer"].str.lower()))
    assert EEDI.read_train(folder).digest == EEDI.read_train(planted["eedi"]).digest


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("QuestionId", "0", "row 3: QuestionId '0' appears twice"),
        ("CorrectAnswer", "E", "row 3: CorrectAnswer 'E' is not A, B, C or D"),
        ("MisconceptionAId", "999", "row 3: MisconceptionAId '999' is not in misconception_mapping.csv"),
    ],
)
def test_bad_rows_are_named(tmp_path, column, value, message):
    def change(table):
        table.loc[1, column] = value

    with pytest.raises(UserError, match=message):
        EEDI.read_train(edited(tmp_path / "d", change))


@pytest.mark.parametrize(
    ("latex", "plain"),
    [
        (r"\( \frac{x+1}{2} \div 3 \)", "(x+1)/2 ÷ 3"),
        (r"\( 1 \frac{1}{2} \)", "1 1/2"),
        (r"\( 25 \mathrm{~cm}^{2} \) at \( 90^{\circ} \)", "25 cm^2 at 90°"),
        (r"\[ \sqrt{x^{2 n}} \leq 5 \% \]", "sqrt(x^(2 n)) ≤ 5 %"),
        ("![A square]() 1e3", "A square 1e3"),
    ],
)
def test_trimmed_latex_says_the_same(latex, plain):
    assert trim_latex(latex) == plain
