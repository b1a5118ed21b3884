"""Input that is too large, text that looks like code, missing extras, and runs from unknown_names."""

import json
import os

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import rankstack
from rankstack import UserError
from rankstack.artifacts.saved_run import SavedRun
from rankstack.core import errors, tables
from rankstack.core.tables import read_table
from tests.support.building import task
from tests.support.commands import cli
from tests.support.planted import write_eedi
from tests.support.tiny import save_tiny


def frozen(model, **backbone):
    return {"recall": {"kind": "two_tower", "backbone": {"model": model, **backbone}, "train": None}}


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("name", "size", "read"),
    [
        ("t.csv", 2**31, lambda path: read_table(path, ["id"])),
        ("r.yaml", 2**20, rankstack.plan),
        ("n.ipynb", 2**28, task("ai4code").read_test),
    ],
)
def test_a_file_past_its_limit_is_refused_unread(tmp_path, name, size, read):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, size + 1)
    with pytest.raises(UserError, match=f"{name}: larger than the limit"):
        read(tmp_path / name)


def test_too_many_cells_and_too_long_a_text_are_refused(tmp_path, monkeypatch):
    cells = list(map(str, range(5001)))
    (tmp_path / "test").mkdir()
    (tmp_path / "test" / "n.json").write_text(
        json.dumps(dict.fromkeys(("cell_type", "source"), dict.fromkeys(cells, "code")))
    )
    with pytest.raises(UserError, match="5,001 cells, where the limit is 5,000"):
        task("ai4code").read_test(tmp_path)
    monkeypatch.setattr(tables, "MAX_CELL_CHARACTERS", 100)
    table = pd.DataFrame({"text": ["short", "x" * 101]})
    table.to_parquet("t.parquet")
    table.to_json("t.jsonl", orient="records", lines=True)
    table.to_csv("t.csv")
    for name in ("t.parquet", "t.jsonl", "t.csv"):
        with pytest.raises(UserError, match=r"row [23]: .*limit"):
            read_table(tmp_path / name, ["text"])


def test_a_question_that_looks_like_code_reaches_the_model_as_it_is(run, tiny, tmp_path, trained_on):
    text, data = "{answer} ${oc.env:HOME} <|im_end|> [SEP] <b> =1+1", write_eedi(tmp_path / "data", 12)
    pd.read_csv(data / "train.csv").assign(QuestionText=text).to_csv(data / "train.csv", index=False)
    stages = {"recall": {"kind": "two_tower", "backbone": {"model": tiny["qwen2"]}, "query": "{question}"}}
    result = run(stages, "task.trim_latex=false", data=str(data))
    assert set(trained_on[0].queries["question"]) == {text}
    worst = json.loads((result.folder / "validation" / "recall.worst.json").read_text())
    assert all(text in query["query"] for query in worst)
    assert "oc.env" not in (result.folder / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("override", "extra"),
    [
        ("stages.last.backbone.quantize=nf4", "bitsandbytes"),
        ("stages.last.backbone.engine=vllm", "vllm"),
        ("stages.recall.backbone.engine=int8", "int8"),
        ("runtime.trackers=[wandb]", "wandb"),
    ],
)
def test_a_missing_extra_is_named_before_anything_trains(run, cascade, tiny, monkeypatch, trained_on, override, extra):
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=rf"Install rankstack with its \[{extra}\] extra"):
        run(cascade | {"last": frozen(tiny["qwen2"])["recall"]}, override)
    assert not trained_on


def test_a_nan_score_stops_the_stage_with_its_likely_cause(run, tmp_path):
    file = f"{save_tiny('bert', tmp_path / 'model')}/model.safetensors"
    save_file({name: weight * torch.inf for name, weight in load_file(file).items()}, file, {"format": "pt"})
    with pytest.raises(UserError, match=r"stages\.recall: a score came out as NaN .* fp16 overflow"):
        run(frozen(str(tmp_path / "model")))


def test_a_strangers_run_runs_its_models_code_only_if_its_user_asks(run, planted, tmp_path):
    model = tmp_path / "model"
    save_tiny("bert", model)
    (model / "own.py").write_text("open('ran', 'w').close()\nimport transformers\nclass Own(transformers.BertModel): 0")
    edit_json(model / "config.json", lambda config: config.update(auto_map={"AutoModel": "own.Own"}))
    folder = run(frozen(str(model))).folder
    edit_json(
        folder / "run.json", lambda run: run["recipe"]["stages"]["recall"]["backbone"].update(trust_remote_code=True)
    )
    with pytest.raises(UserError, match="If you trust it, pass"):
        rankstack.predict(folder, data=planted["eedi"])
    assert not (tmp_path / "ran").exists()
    trusting = "stages.recall.backbone.trust_remote_code=true"
    assert cli("predict", folder, trusting, f"data={planted['eedi']}", HF_MODULES_CACHE="modules").returncode == 0
    assert (tmp_path / "ran").exists()


def test_a_strangers_run_reads_neither_the_environment_nor_other_files(run, tiny, tmp_path):
    folder = run(frozen(tiny["bert"])).folder
    edit_json(folder / "run.json", lambda run: run["recipe"]["stages"]["recall"].update(query="${oc.env:HOME}"))
    assert SavedRun(folder).recipe({}).stages["recall"].query == "${oc.env:HOME}"
    edit_json(folder / "run.json", lambda run: run["recipe"]["stages"]["recall"].update(query="{answer}"))

    (folder / "catalogue.parquet").rename(tmp_path / "catalogue.parquet")
    (folder / "catalogue.parquet").symlink_to(tmp_path / "catalogue.parquet")
    with pytest.raises(UserError, match="leads out of the run's folder"):
        rankstack.export(folder, "bundle", download_wheels=False)
