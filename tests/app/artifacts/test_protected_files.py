"""Where commands may write, and what their tables say."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import rankstack
from rankstack import UserError
from rankstack.core.spreadsheets import unescape
from tests.support.planted import write_eedi

WORDS = {"words": {"kind": "lexical"}}


def frozen(model):
    return {"recall": {"kind": "two_tower", "backbone": {"model": str(model)}, "train": None}}


def write_retrieval(folder, labels):
    """Each query's text matches the item `a`."""
    folder.mkdir()
    pd.DataFrame({"id": list("abcd"), "text": ["apple", "berry", "cherry", "date"]}).to_csv(folder / "items.csv")
    texts = [f"apple {number}" for number in range(len(labels))]  # equal texts would share a fold
    pd.DataFrame({"id": list(labels), "text": texts}).to_csv(folder / "queries.csv")
    pairs = [(query, item) for query, items in labels.items() for item in items]
    pd.DataFrame(pairs, columns=["query_id", "item_id"]).to_csv(folder / "labels.csv")
    return str(folder)


def test_predict_overwrites_nothing_that_a_run_holds_or_was_made_from(run, tiny, planted, tmp_path):
    data, more = write_eedi(tmp_path / "data", 12), write_eedi(tmp_path / "more", 6)
    model = shutil.copytree(tiny["bert"], tmp_path / "model")
    (data / "train.csv").rename("elsewhere.csv")
    (data / "train.csv").symlink_to(tmp_path / "elsewhere.csv")
    Path("notes.csv").write_text("id,note\n0,a note\n")
    notes = {"note": {"path": "notes.csv", "id": "id", "column": "note"}}
    folder = run(frozen(model), data=str(data), sets={"more": {"path": "more"}}, item_text=notes, output="run").folder
    other = run(WORDS, output="other").folder
    Path("door").symlink_to(data)
    Path("link.csv").symlink_to(folder / "folds.csv")
    targets = [folder / "run.json", folder / "submission.csv", other / "metrics.json", "link.csv", "recipe.yaml"]
    targets += [data / "train.csv", "elsewhere.csv", "door/test.csv", more / "train.csv", "notes.csv"]
    targets += [model / "config.json", next(tmp_path.glob("cache/entries/*/pairs/*")), planted["eedi"] / "test.csv"]
    for target in targets:
        with pytest.raises(UserError, match="is part of"):
            rankstack.predict(folder, data=planted["eedi"], output=target)

    for own in (Path("mine.csv"), folder / "mine.csv", data / "mine.csv", data / "submission.csv"):
        own.write_text("earlier")
        assert len(pd.read_csv(rankstack.predict(folder, data=planted["eedi"], output=own).path))


def test_export_keeps_a_bundle_that_the_run_reads_its_model_from(run, tiny):
    bundle = rankstack.export(run(frozen(tiny["bert"])), "bundle", download_wheels=False).folder
    second = run(frozen(next(bundle.glob("base/*"))), output="second")
    with pytest.raises(UserError, match="is part of the input"):
        rankstack.export(second, bundle, download_wheels=False)
    (second.folder / "folds.csv").unlink()
    with pytest.raises(UserError, match="holds a run"):
        rankstack.export(second, second.folder, download_wheels=False)


@pytest.mark.parametrize("setting", ["output", "cache", "runtime.log_dir"])
def test_a_folder_that_cannot_be_written_is_found_before_training(run, cascade, trained_on, setting):
    Path("file").touch()
    with pytest.raises(UserError, match=f"{setting}: can't write in .*file/below"):
        run(cascade, f"{setting}=file/below", "runtime.trackers=[tensorboard]")
    assert not trained_on


def test_a_studys_report_is_found_unwritable_before_its_cells_run(tmp_path):
    Path("file").touch()
    with pytest.raises(UserError, match="can't write in file"):
        rankstack.compare("studies/demo", output="file/report.html")
    assert not (tmp_path / "runs").exists()


def test_ids_in_the_folds_are_no_formulas_and_can_be_joined_on(run, tmp_path):
    ids = ["=1+1", "@SUM(A1)", "-a", "-12", "plain"]
    data = write_retrieval(tmp_path / "data", dict.fromkeys(ids, "a"))
    folder = run(WORDS, task="retrieval", data=data).folder
    shown, exact = pd.read_csv(folder / "folds.csv"), pd.read_parquet(folder / "folds.parquet")
    assert set(shown["query_id"]) == {"'=1+1", "'@SUM(A1)", "'-a", "-12", "plain"}
    assert set(exact["query_id"]) == set(ids)
    assert list(shown["query_id"].map(unescape)) == list(exact["query_id"])


def test_recall_is_averaged_over_queries(run, tmp_path):
    data = write_retrieval(tmp_path / "data", {"q1": "a", "q2": "abcd", "q3": "ab"})
    result = run(
        WORDS, "task.metric=Recall@1", "stages.words.depth=1", "split.holdout=false", task="retrieval", data=data
    )
    figures, expected = result.metrics["stages"]["words"], (1 + 1 / 4 + 1 / 2) / 3  # pooled, it would be 3 / 7
    assert [figures["metric"], figures["recall"], figures["recall_at"]["1"]] == pytest.approx([expected] * 3)
