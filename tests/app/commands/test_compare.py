import base64
import json
import re

import numpy as np
import pandas as pd
import pytest
import yaml

import rankstack
from rankstack import UserError
from rankstack.core.significance import effective_groups
from rankstack.recipes import loader
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import Recipe
from rankstack.recipes.study import Study
from rankstack.reports.statistics import interval
from tests.support.commands import cli
from tests.support.planted import write_eedi

WORDS, BLIND = ({"words": {"kind": "lexical", **query}} for query in ({}, {"query": "x"}))


def equally_good(rng, groups, spread):
    """Differences between two systems, each of which has its better and worse groups."""
    sizes = np.ceil(8 * rng.lognormal(sigma=spread, size=groups)).astype(int)
    group = np.repeat(np.arange(groups), sizes)
    return rng.normal(size=groups)[group] * 0.3 + rng.normal(size=len(group)), rng.uniform(1, 3, len(group)), group


@pytest.mark.parametrize(("groups", "spread"), [(6, 0.3), (14, 1), (60, 0.3), (60, 1)])
def test_the_interval_of_two_equally_good_systems_covers_zero_95_times_in_100(groups, spread):
    rng = np.random.default_rng(0)
    bounds = np.array([interval(*equally_good(rng, groups, spread)) for _ in range(1000)])
    assert np.mean((bounds[:, 0] < 0) & (bounds[:, 1] > 0)) == pytest.approx(0.95, abs=0.025)


def test_corrected_intervals_hold_together():
    rng = np.random.default_rng(0)
    bounds = np.array([[interval(*equally_good(rng, 40, 0.5), 5) for _ in range(5)] for _ in range(300)])
    assert np.mean(((bounds[..., 0] < 0) & (bounds[..., 1] > 0)).all(1)) == pytest.approx(0.95, abs=0.03)


def test_runs_of_two_tasks_make_one_table(run, cascade, tmp_path):
    runs = [
        run(stages, "split.holdout=false", task=task, output=f"{task}/{name}")  # enough groups for intervals
        for task in ("eedi", "ai4code")
        for name, stages in {"blind": BLIND, "full": cascade}.items()
    ]
    comparison = rankstack.compare(*(each.folder for each in runs), output=["t.csv", "t.md", "t.html"])
    table = comparison.table
    assert list(table["value"]) == pytest.approx([each.metric for each in runs])
    assert list(table["difference"][1::2]) == pytest.approx([runs[n + 1].metric - runs[n].metric for n in (0, 2)])
    assert (table["low"] < table["difference"])[1::2].all()
    assert table["low"][1] > 0
    assert (table[["training_seconds", "queries_per_second", "peak_bytes"]] > 0).all(axis=None)
    pd.testing.assert_frame_equal(pd.read_csv("t.csv"), table, check_dtype=False)
    assert f"| ai4code | ai4code/full | Kendall tau | {runs[3].metric:.4f} |" in (tmp_path / "t.md").read_text()
    page = (tmp_path / "t.html").read_text()
    for heading in (
        "inference cost",
        "Recall at k",
        "Training loss",
        "By subject",
        "in the notebook",
        ">seen",
        "worst",
    ):
        assert heading in page
    assert not re.search(r"<script|https?:", page)
    flipped = rankstack.compare(runs[0].folder, runs[1].folder, baseline="full").table
    assert flipped["difference"][0] == pytest.approx(-table["difference"][1])


def test_one_run_gives_a_row_for_each_stage(run):
    result = run({"blind": BLIND["words"], **WORDS}, "split.holdout=false")
    comparison = rankstack.compare(result, baseline="words", output="t.csv")
    values = [stage["metric"] for stage in result.metrics["stages"].values()]
    for table in (comparison.stages, pd.read_csv("t.csv")):
        assert list(table["stage"]) == ["blind", "words"]
        assert list(table["value"]) == pytest.approx(values)
        assert table["low"][0] < values[0] - values[1] < table["high"][0] < 0
    assert "blind" in str(comparison)


@pytest.mark.parametrize("task", ["eedi", "ai4code", "retrieval"])
def test_the_worst_queries_are_the_worst_by_the_metric(run, task):
    folder = run(WORDS, "split.holdout=false", task=task).folder / "validation"
    worst = json.loads((folder / "words.worst.json").read_text())
    lowest = pd.read_parquet(folder / "words.parquet")["value"].nsmallest(12)
    assert [query["value"] for query in worst] == pytest.approx(list(lowest))


def test_too_few_groups_are_said_in_place_of_an_interval(run, tmp_path):
    runs = [run(stages, "limit=9", output=name).folder for name, stages in {"a": BLIND, "b": WORDS}.items()]
    comparison = rankstack.compare(*runs, output=["t.csv", "t.md", "t.html"])
    assert comparison.table[["low", "high"]].isna().all(axis=None)
    assert pd.notna(comparison.table["difference"][1])
    for text in (str(comparison), *((tmp_path / name).read_text() for name in ("t.csv", "t.md", "t.html"))):
        assert "too few groups" in text
        assert "confidence" not in text


def test_groups_count_by_their_weight():
    assert effective_groups(np.ones(12), np.arange(12) // 2) == 6
    assert effective_groups(np.r_[91, np.ones(9)], np.arange(10)) == pytest.approx(10_000 / 8290)


def test_other_data_or_splits_are_refused_but_other_tidying_is_not(run, tmp_path):
    base = run(WORDS, output="base").folder
    relabelled, reworded = write_eedi(tmp_path / "a", random_labels=True), write_eedi(tmp_path / "b")
    (reworded / "train.csv").write_text((reworded / "train.csv").read_text().replace("riry", "other"))
    for change in ("split.folds=4", "split.holdout=false", "limit=9", f"data={relabelled}", f"data={reworded}"):
        with pytest.raises(UserError, match="different data or splits"):
            rankstack.compare(base, run(WORDS, change).folder)
    assert len(rankstack.compare(base, run(WORDS, "task.trim_latex=false").folder).table) == 2


def test_users_text_stays_text_and_their_files_stay_theirs(run, tmp_path):
    data = write_eedi(tmp_path / "data")
    table = pd.read_csv(data / "train.csv")
    table.assign(SubjectName="<b>{{ 7 * 7 }}", QuestionText="<script>x</script>").to_csv(
        data / "train.csv", index=False
    )
    names = ["=1+1", "<i>a|$b^$"]
    runs = [run(BLIND, "task.trim_latex=false", data=str(data), output=name).folder for name in names]
    rankstack.compare(*runs, output=["t.csv", "t.md", "t.html"])
    page = (tmp_path / "t.html").read_text()
    assert "&lt;script&gt;x" in page
    assert "&lt;b&gt;{{ 7 * 7 }}" in page
    assert not re.search("<script|<i>", page)
    assert b"<i>" not in b"".join(map(base64.b64decode, re.findall(r'base64,([^"]+)', page)))
    assert list(pd.read_csv("t.csv")["system"]) == ["'=1+1", names[1]]
    assert r"\<i\>a\|\$b^\$" in (tmp_path / "t.md").read_text()
    with pytest.raises(UserError, match="wasn't written by rankstack"):
        rankstack.compare(*runs, output=data / "train.csv")


@pytest.fixture
def study(tmp_path, planted, tiny):
    values = {
        "profile": "cpu",
        "split": {"folds": 3, "holdout": True},
        "tasks": {"eedi": {"data": str(planted["eedi"])}},
        "architectures": {
            "words": {"stages": WORDS},
            "towers": {"stages": {"recall": {"kind": "two_tower", "backbone": "${vars.backbone}"}}},
        },
        "backbones": {"bert": tiny["bert"], "lost": "./nowhere"},
        "seeds": [0, 1],
    }
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
    return tmp_path / "study.yaml"


def test_a_study_crosses_its_axes_where_they_make_a_difference(study):
    changes = {"overrides": {"long": {"limit": 9}, "short": {"limit": 6}}, "backbones": {"lost": None}}
    assert [cell.system for cell in Study.load(study, {"seeds": [3]}).cells()] == [
        "words",
        "towers / bert",
        "towers / lost",
    ]
    assert len(list(Study.load(study, changes).cells())) == 2 * 2 * 2
    mixed = {"overrides": {"mixed": {"stages": {"mix": {"kind": "blend", "inputs": ["words"]}}}}}
    assert next(Study.load(study, mixed).cells()).values["until"] == "mix"
    for mistake, message in {"baseline=tower": "Did you mean 'towers'", "seedz=[1]": "Did you mean 'seeds'"}.items():
        with pytest.raises(UserError, match=message):
            rankstack.compare(study, mistake)


@pytest.mark.parametrize("name", loader.bundled_names(loader.STUDIES))
def test_each_cell_of_a_bundled_study_is_a_valid_recipe(name):
    assert f"rankstack compare {name}" in loader.locate(name, subfolder=loader.STUDIES).read_text().splitlines()[0]
    cells = list(Study.load(name, {}).cells())
    assert len({tuple(Graph(Recipe.layered(cell.values, {})).order) for cell in cells}) >= 4


@pytest.mark.slow
def test_a_failed_cell_loses_no_other_and_a_second_go_trains_nothing(study, tmp_path):
    first = cli("compare", study, "-o", "report.html")
    assert first.returncode == 1
    assert first.stdout.count("FAILED eedi: towers / lost") == 2
    table = pd.read_csv(tmp_path / "runs" / "study" / "comparison.csv")
    assert (list(table["system"]), list(table["seeds"])) == (["words", "towers / bert"], [2, 2])
    assert table["seed_deviation"][1] > 0
    assert table["parameters"][1] > 10_000

    again = rankstack.compare(study, "backbones.lost=null", "seeds=[1]")
    assert not again.failures
    assert all(stage["cached"] for system in again.systems for stage in system.metrics["stages"].values())
