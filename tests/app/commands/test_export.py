import json
import re
import shutil
import sysconfig
from importlib.util import find_spec

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

import rankstack
from rankstack import UserError
from rankstack.core.files import files_under
from rankstack.heads.two_tower import TwoTower
from tests.support.commands import cli
from tests.support.server import competent, serving
from tests.support.tiny import save_tiny

WORDS = {"words": {"kind": "lexical"}}


def export(run, *overrides, **options):
    return rankstack.export(run.folder, "bundle", *overrides, download_wheels=False, **options)


def llm_cascade(model, **backbone):
    shared = {"backbone": {"model": model, "lora": {"rank": 4}, **backbone}, "train": {"rate": 3e-3, "evals": 0}}
    return {
        "recall": {"kind": "two_tower", **shared},
        "rerank": {"kind": "pairwise", "input": "recall", "train_depth": 3, **shared},
    }


def execute(bundle, **parameters):
    """Runs the notebook with some of its settings replaced, and returns all that it printed."""
    notebook = nbformat.read(bundle / "notebook" / "submission.ipynb", 4)
    nbformat.validate(notebook)
    (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    settings.source += "".join(f"\n{name} = {str(value)!r}" for name, value in parameters.items())
    NotebookClient(notebook, timeout=600).execute()
    return "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "competition"), [("eedi", "eedi-mining-misconceptions-in-mathematics"), ("ai4code", "AI4Code")]
)
def test_a_bundle_and_its_notebook_need_nothing_else(run, cascade, planted, tmp_path, monkeypatch, task, competition):
    encoder, decoder = (save_tiny(kind, tmp_path / "models" / kind) for kind in ("bert", "qwen2"))
    cascade["recall"] |= {"backbone": {"model": encoder}}
    cascade["rerank"] |= {"backbone": {"model": decoder, "lora": {}}, "final": "mean_adapters"}
    cascade["frozen"] = {"kind": "two_tower", "backbone": {"model": encoder}, "train": None}
    cascade["fusion"]["inputs"].append("frozen")
    result = run(cascade, "submit=fusion", task=task, split={"folds": 2})
    expected = result.submission.read_bytes()
    bundle = export(result, user="someone").folder
    for name, path in files_under(bundle).items():
        assert str(tmp_path.parent).encode() not in path.read_bytes(), name

    inputs = tmp_path / "input"
    bundle = shutil.move(bundle, inputs / "datasets" / "someone" / "rankstack-bundle", shutil.copy)
    shutil.copytree(planted[task], inputs / competition)
    for name in ("runs", "models", "cache"):
        shutil.rmtree(tmp_path / name)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    assert cli("predict", bundle, f"data={planted[task]}", "-o", "moved.csv", HF_HUB_OFFLINE="1").returncode == 0
    assert (tmp_path / "moved.csv").read_bytes() == expected
    printed = execute(bundle, INPUT=inputs, OUTPUT=tmp_path / "working")
    assert printed.index("Every model scores as it did at export") < printed.index("from 'fusion'")
    assert (tmp_path / "working" / "submission.csv").read_bytes() == expected


@pytest.mark.slow
def test_in_the_notebook_a_later_stages_crash_is_loud_and_loses_nothing(run, planted, tmp_path):
    bundle = export(run(WORDS | {"fusion": {"kind": "gbdt", "inputs": ["words"]}}, "submit=fusion")).folder.absolute()
    (bundle / "models" / "fusion" / "0" / "gbdt.json").write_text("{}")
    manifest = json.loads((bundle / "run.json").read_text())
    del manifest["checksums"]  # which would name the damage before any stage ran
    (bundle / "run.json").write_text(json.dumps(manifest))
    assert "A STAGE FAILED" in execute(bundle, BUNDLE=bundle, DATA=planted["eedi"], OUTPUT=tmp_path)
    assert len(pd.read_csv(tmp_path / "submission.csv")) == 18


def test_the_notebook_refuses_wheels_for_another_python(run, monkeypatch):
    monkeypatch.setattr("rankstack.artifacts.bundle.wheels.write", lambda *_: None)
    result = run(WORDS)
    bundle = rankstack.export(result, "bundle", python="3.99").folder
    with pytest.raises(
        CellExecutionError, match=f"Python 3.99, .* Export with --python {sysconfig.get_python_version()}"
    ):
        execute(bundle)
    with pytest.raises(UserError, match="python"):
        rankstack.export(result, "bundle", python="3.9")


@pytest.mark.slow
def test_the_notebook_stops_at_a_wrong_attached_model(run, tiny, planted, tmp_path):
    stages = {"recall": llm_cascade(tiny["qwen2"])["recall"]}
    bundle = export(run(stages), attach={tiny["qwen2"]: "someone/models"}).folder.absolute()
    save_tiny("qwen2", tmp_path / "input" / "models", initializer_range=0.5)
    with pytest.raises(CellExecutionError, match="doesn't score here as it did at export"):
        execute(bundle, INPUT=tmp_path / "input", BUNDLE=bundle, DATA=planted["eedi"], OUTPUT=tmp_path)
    assert not (tmp_path / "submission.csv").exists()


@pytest.mark.slow
def test_a_model_from_the_hub_is_copied_without_its_other_formats(run, planted, tmp_path):
    frozen = {"kind": "two_tower", "backbone": {"model": "sentence-transformers/all-MiniLM-L6-v2"}, "train": None}
    result = run({"frozen": frozen})
    bundle = export(result)
    assert bundle.sizes["base"] < 100e6
    offline = {"HF_HOME": "empty", "HF_HUB_CACHE": "empty", "HF_HUB_OFFLINE": "1"}
    assert cli("predict", bundle.folder, f"data={planted['eedi']}", **offline).returncode == 0
    assert (tmp_path / "submission.csv").read_bytes() == result.submission.read_bytes()


def test_a_prompt_that_opens_with_a_slash_is_no_path(run):
    bundle = export(
        run({"words": {"kind": "lexical", "query": "/no_think and/or {answer}", "item": "/ever/so"}})
    ).folder
    stage = json.loads((bundle / "run.json").read_text())["recipe"]["stages"]["words"]
    assert (stage["query"], stage["item"]) == ("/no_think and/or {answer}", "/ever/so")


def test_a_catalogue_is_encoded_once_at_export(run, cascade, planted, monkeypatch):
    result = run(cascade, "until=recall")
    bundle, sides, real = export(result), [], TwoTower.embed
    monkeypatch.setattr(TwoTower, "embed", lambda self, data, side: sides.append(side) or real(self, data, side))
    assert rankstack.predict(bundle.folder, data=planted["eedi"]).path.read_text() == result.submission.read_text()
    assert sides == ["query"]


def test_merging_moves_no_score_and_leaves_no_adapter(run, tiny):
    bundle = export(run(llm_cascade(tiny["qwen2"]), "submit=rerank"), merge=True)
    assert not [name for name in files_under(bundle.folder) if "adapter" in name or name.startswith("base/")]
    assert list(bundle.drift) == ["recall", "rerank"]
    assert all(figures["most moved"] < 1e-3 for figures in bundle.drift.values())


def test_a_base_in_nf4_is_shared_and_scores_as_qlora_trained_it(run, tmp_path, planted):
    model = save_tiny("qwen2", tmp_path / "model", hidden_size=128, intermediate_size=512)
    result = run(llm_cascade(model, quantize="nf4"), "submit=rerank")
    plain, small = export(result).sizes["base"], export(result, quantize="nf4")
    assert small.sizes["base"] < 0.4 * plain
    assert len(list((small.folder / "base").iterdir())) == 1
    assert small.drift["rerank"]["most moved"] < 1e-3
    assert (small.folder / "wheels" / "requirements.txt").read_text().count("bitsandbytes>=") == 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["nf4", "gptq", "awq"])
def test_merged_weights_in_4_bits_drift_a_little(run, tmp_path, method):
    if method != "nf4" and not find_spec("gptqmodel"):
        pytest.skip("needs gptqmodel")
    model = save_tiny("qwen2", tmp_path / "model", hidden_size=128, intermediate_size=256, initializer_range=0.03)
    stages = WORDS | {"rerank": llm_cascade(model)["rerank"] | {"input": "words"}}
    bundle = export(run(stages, "submit=rerank"), merge=True, quantize=method)
    assert "quantization_config" in (bundle.folder / "models/rerank/0/config.json").read_text()
    assert 1e-6 < bundle.drift["rerank"]["mean probability moved"] < 0.05


def test_an_attached_base_is_not_copied_and_the_metadata_is_what_kaggle_takes(run, tiny, planted):
    handle, result = "qwen-lm/qwen2.5/transformers/32b-instruct/1", run(llm_cascade(tiny["qwen2"]), "submit=rerank")
    bundle = export(result, attach={tiny["qwen2"]: handle}, user="someone").folder
    assert not (bundle / "base").exists()
    places = [f"stages.{name}.backbone.model={tiny['qwen2']}" for name in ("recall", "rerank")]
    assert rankstack.predict(bundle, *places, data=planted["eedi"]).path.read_text() == result.submission.read_text()

    dataset, kernel = (
        json.loads(next(bundle.rglob(f"{kind}-metadata.json")).read_text()) for kind in ("dataset", "kernel")
    )
    assert re.fullmatch(r"someone/[a-z0-9-]{6,50}", dataset["id"])
    assert len(dataset["licenses"]) == 1
    assert kernel["id"] == f"someone/{kernel['title']}"
    assert (kernel["dataset_sources"], kernel["model_sources"]) == ([dataset["id"]], [handle])
    assert (kernel["enable_internet"], kernel["is_private"], kernel["machine_shape"]) == (False, True, "NvidiaTeslaT4")
    assert handle in (bundle / "notebook" / kernel["code_file"]).read_text()
    with pytest.raises(UserError, match="no Kaggle handle"):
        export(result, attach={tiny["qwen2"]: "qwen"})


def test_a_server_leaves_no_trace_and_may_not_be_needed_offline(run, monkeypatch, planted):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    with serving(competent) as server:
        note = {"kind": "reason", "api": {"model": "scripted", "base_url": server.url}}
        on_items = {"note": note | {"side": "item", "prompt": "{misconception}"}}
        result = run(on_items | {"words": {"kind": "lexical", "item": "{misconception} {note}"}})
        on_queries = run(
            {"note": note | {"prompt": "{answer}"}, "words": {"kind": "lexical", "query": "{note}"}}, output="b"
        )
    bundle = export(result).folder
    assert not re.search(
        f"made-up-key|{server.url}".encode(), b"".join(p.read_bytes() for p in files_under(bundle).values())
    )
    assert rankstack.predict(bundle, data=planted["eedi"]).path.read_text() == result.submission.read_text()
    with pytest.raises(UserError, match="calls a server for each query"):
        export(on_queries)


def test_a_bundle_replaces_only_a_bundle(run, tmp_path):
    result = run(WORDS)
    with pytest.raises(UserError, match="holds a run"):
        rankstack.export(result.folder, result.folder)
    with pytest.raises(UserError, match="nothing to merge or quantise"):
        export(result, merge=True)
    (tmp_path / "bundle" / "wheels").mkdir(parents=True)
    with pytest.raises(UserError, match="wasn't written by rankstack"):
        export(result)
    (tmp_path / "bundle" / "wheels").rmdir()
    assert export(result).sizes == export(result).sizes
