"""Files that a bad disk or a broken copy has changed."""

import json
from collections import Counter

import pandas as pd
import pytest

import rankstack
from rankstack import UserError
from rankstack.core import checksums
from rankstack.pipeline.cache import Cache
from tests.support.commands import cli

FUSED = {
    "words": {"kind": "lexical"},
    "fusion": {"kind": "gbdt", "inputs": ["words"], "lightgbm": {"rounds": 5}, "catboost": {"rounds": 2, "depth": 2}},
}


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_each_command_names_a_damaged_file_that_it_reads_and_minds_no_other(run, planted):
    folder = run(FUSED, "submit=fusion").folder
    commands = {
        "predict": lambda: rankstack.predict(folder, data=planted["eedi"], output="out.csv"),
        "load": lambda: rankstack.load(folder),
        "export": lambda: rankstack.export(folder, "bundle", download_wheels=False),
        "compare": lambda: rankstack.compare(folder),
    }
    readers = {
        "models/fusion/0/lightgbm-0.txt": {"predict", "load", "export"},
        "catalogue.parquet": {"load", "export"},
        "validation/fusion.parquet": {"compare"},
    }
    for name, reading in readers.items():
        flip_a_bit(folder / name)
        for command, call in commands.items():
            if command in reading:
                with pytest.raises(UserError, match=f"{name} is damaged"):
                    call()
            else:
                assert call()
        flip_a_bit(folder / name)


def test_a_bundles_base_model_is_checked(run, tiny, planted):
    folder = run({"recall": {"kind": "two_tower", "backbone": {"model": tiny["bert"]}, "train": None}}).folder
    bundle = rankstack.export(folder, "bundle", download_wheels=False).folder
    flip_a_bit(next(bundle.glob("base/*/model.safetensors")))
    with pytest.raises(UserError, match=r"base/.*/model\.safetensors is damaged"):
        rankstack.predict(bundle, data=planted["eedi"])


@pytest.mark.parametrize("name", ["lightgbm-0.txt", "catboost-0.cbm", "gbdt.json"])
def test_a_cut_file_of_a_run_without_checksums_is_named(run, planted, name):
    folder = run(FUSED, "submit=fusion").folder
    manifest = json.loads((folder / "run.json").read_text())
    del manifest["checksums"]
    (folder / "run.json").write_text(json.dumps(manifest))
    file = folder / "models" / "fusion" / "0" / name
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 3])
    done = cli("predict", folder, f"data={planted['eedi']}")  # in a process that may crash
    assert done.returncode == 2
    assert f"{name} is damaged" in done.stderr


def test_a_damaged_cache_entry_is_built_again_and_no_file_is_hashed_twice(run, tmp_path, monkeypatch):
    expected = run(FUSED, "submit=fusion").submission.read_bytes()
    trees = next(tmp_path.glob("cache/entries/*/lightgbm-0.txt"))
    whole = trees.read_bytes()
    flip_a_bit(trees)
    hashed, real = Counter(), checksums.checksum
    monkeypatch.setattr(checksums, "checksum", lambda path: hashed.update([path]) or real(path))
    again = run(FUSED, "submit=fusion")
    assert again.metrics["stages"]["words"]["cached"]
    assert again.metrics["stages"]["fusion"]["trained"]
    assert (trees.read_bytes(), again.submission.read_bytes()) == (whole, expected)
    assert not [path for path in hashed if "models" in path.parts[-4:]]
    assert set(hashed.values()) == {1}


@pytest.mark.parametrize("cut", [False, True])
def test_interrupted_work_is_resumed_only_if_it_is_whole(tmp_path, cut):
    shard = tmp_path / "unfinished" / "key" / "result" / "00000.parquet"
    shard.parent.mkdir(parents=True)
    pd.DataFrame({"score": [1.0]}).to_parquet(shard)
    if cut:
        shard.write_bytes(shard.read_bytes()[:-20])
    entry = Cache(tmp_path).get("key", "stage", "test", lambda *_: None)
    assert (entry / shard.name).exists() != cut
