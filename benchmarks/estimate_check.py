"""`plan`'s arithmetic against measured times on this CPU. python -m benchmarks.estimate_check EEDI NOTEBOOKS [CASE…]

The rates come from a bare matrix product and a bare sum. Times are this process's CPU
time on one thread, without loading. It exits with 1 if an estimate is out by more than 30%.
"""

import os

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.fastpaths import onednn
from rankstack.backbones.memory import Shape, adapter_rank
from rankstack.backbones.throughput import Throughput
from rankstack.pipeline import dry_run
from rankstack.pipeline.folds import Folds
from rankstack.pipeline.stand_ins import StandIns
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import Recipe
from rankstack.reports import terminal
from rankstack.trainers.loop import Trainer

TOLERANCE = 0.3
MINILM, MPNET = ({"model": f"sentence-transformers/all-{name}-v2"} for name in ("MiniLM-L6", "mpnet-base"))
CROSS_ENCODER = {"model": "cross-encoder/ms-marco-MiniLM-L6-v2"}
SMOL = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
MODERNBERT = {"model": "answerdotai/ModernBERT-base", "max_tokens": 1024}
PROMPT = "{question:32} Why {answer:8}?"
TRAINED = {"batch_size": 16, "evals": 0}


def reranker(kind, backbone, depth, train=None, **settings):
    return {"kind": kind, "input": "words", "backbone": backbone, "train_depth": depth, "train": train, **settings}


# By name: the task, how many groups of siblings, and the stage. One that trains is timed in training.
CASES = {
    "encode": ("eedi", 20, {"kind": "two_tower", "backbone": MPNET, "train": None}),
    "cross-encoder-score": ("eedi", 16, reranker("pairwise", CROSS_ENCODER, 8)),
    "llm-pairwise-score": ("eedi", 4, reranker("pairwise", SMOL, 12)),
    "llm-generate": ("eedi", 12, {"kind": "reason", "backbone": SMOL, "prompt": PROMPT, "max_new_tokens": 24}),
    "context-score": ("ai4code", 3, reranker("context", MODERNBERT, 5001, queries=96, items=192)),
    "two-tower-train": ("eedi", 16, {"kind": "two_tower", "backbone": MPNET, "train": TRAINED}),
    "llm-listwise-train": ("eedi", 8, reranker("listwise", SMOL | {"lora": {}}, 5, TRAINED, min_options=5)),
    "joint-train": ("ai4code", 12, reranker("joint", MINILM, 5001, TRAINED | {"batch_size": 96})),
}


def cpu_seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def rates():
    """Of one product in a BERT-base feed-forward block, and of a sum over more memory than any cache holds."""
    rows, weight = torch.randn(4096, 768), torch.randn(3072, 768)
    source, target = torch.ones(2**26), torch.ones(2**26)
    product = onednn.product if onednn.is_faster() else torch.nn.functional.linear
    multiplying = median(cpu_seconds(lambda: product(rows, weight)) for _ in range(5))
    adding = median(cpu_seconds(lambda: torch.add(source, 1, out=target)) for _ in range(5))
    return {
        "tflops": 2 * len(rows) * weight.numel() / multiplying / 1e12,
        "bandwidth": 2 * source.nbytes / adding / 1e9,
    }


def compare(data, task, groups, settings, work):
    stages = {"words": {"kind": "lexical"}, "timed": settings}
    runtime = {"device": "cpu", **rates()}
    graph = Graph(Recipe.of({"task": {"name": task}, "cache": work, "runtime": runtime, "stages": stages}))
    stage, runtime = graph.stages["timed"], graph.recipe.runtime
    rows = data.select(data.queries["siblings"].isin(data.queries["siblings"].unique()[:groups]))
    if rows.shared:
        kept = rows.items.index.isin(rows.labels["item"]) | (rows.items.index < 32)
        rows = replace(rows, items=rows.items[kept])
    stand_ins = StandIns(Folds(graph), rows, {})
    counted, checkpoint = dry_run.count("timed", stand_ins), Checkpoint(stage.backbone)
    throughput = Throughput(Shape(checkpoint), runtime, rank=adapter_rank(checkpoint))
    if stage.train_config:
        return runtime, throughput.seconds(counted.training), time_training(stage, stand_ins, runtime, work)
    scoring = counted.catalogue + counted.a_query * len(rows.queries)
    return runtime, throughput.seconds(scoring), time_scoring(stage, stand_ins, runtime, work)


def time_training(stage, stand_ins, runtime, work):
    seconds, train = [], Trainer.train
    with patch.object(Trainer, "train", lambda self: seconds.append(cpu_seconds(lambda: train(self))) or []):
        stage.fit(stand_ins.job(stage.name, stand_ins.training_rows(stage.name), runtime, work), work)
    return sum(seconds)


def time_scoring(stage, stand_ins, runtime, work):
    shard = stand_ins.shard(stand_ins.labelled.without_labels(), stand_ins.graph.reads(stage.name), for_training=False)
    with closing(stage.view(for_training=False).load(work, runtime)) as model:
        if generator := getattr(model, "generator", None):  # it loads at its first prompt
            generator.generate([[]], "loading")
        return cpu_seconds(lambda: model(shard))


def main(eedi, notebooks, *names):
    data, table, errors = {}, [], []
    for name in names or CASES:
        task, groups, stage = CASES[name]
        if task not in data:
            recipe = Recipe.load(f"{task}/demo", settings={"data": eedi if task == "eedi" else notebooks})
            data[task] = recipe.plugin.read_train(recipe.data_path).labelled()
        with tempfile.TemporaryDirectory() as work:
            runtime, estimated, measured = compare(data[task], task, groups, stage, Path(work))
        errors.append(estimated / measured - 1)
        table.append(
            {"case": name, "GFLOP/s": f"{runtime.tflops * 1000:.0f}", "GB/s": f"{runtime.bandwidth:.1f}"}
            | {"estimated": f"{estimated:.1f} s", "measured": f"{measured:.1f} s", "error": f"{errors[-1]:+.0%}"}
        )
    print(terminal.table(table))
    sys.exit(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    main(*sys.argv[1:])
