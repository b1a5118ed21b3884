"""Short ways to make the objects that tests need."""

import numpy as np
import pandas as pd
import torch

from rankstack.backbones.engines.transformers import Transformer
from rankstack.backbones.runtime import Runtime
from rankstack.core.data import RankingSet
from rankstack.core.scores import Scores
from rankstack.core.settings import parse
from rankstack.core.shard import Shard
from rankstack.heads.base import Process, Setup
from rankstack.recipes import registry
from rankstack.stages.common.shortlist import slates_of
from rankstack.testing import random_scores
from rankstack.trainers.negatives import Negatives, Sampler

CPU = Runtime(device="cpu")


def task(name, **settings):
    plugin = registry.task_class(name)
    return plugin(plugin.Config(**settings))


def catalogue_set(queries, items, labels=()):
    """From texts. Ids are `q0`, `i0`…, and labels are pairs of numbers."""
    return RankingSet.build(
        pd.DataFrame({"id": [f"q{n}" for n in range(len(queries))], "text": queries}),
        pd.DataFrame({"id": [f"i{n}" for n in range(len(items))], "name": items}),
        pd.DataFrame([(f"q{query}", f"i{item}") for query, item in labels], columns=["query", "item"]),
    )


def key(data, name):
    table = data.queries if name in set(data.queries["id"]) else data.items
    return int(table.index[table["id"] == name][0])


def scores_from(probabilities):
    """From {query: {item: probability}}."""
    query, item, mass = zip(*((q, i, p) for q, row in probabilities.items() for i, p in row.items()), strict=True)
    return Scores.ranked(query, item, np.log(mass), mass)


def shard_of(name, folder, queries=12):
    data = task(name).read_train(folder).labelled()
    data = data.select(data.sample(queries))
    return Shard(data, {"earlier": random_scores(data)})


def make_head(kind, task_name, shard=None, start=None, runtime=CPU, **settings):
    """A head that trains on `shard`, or without one only scores."""
    stage = registry.stage_class(kind)
    given = task(task_name).wording | {"kind": kind, "input": "earlier"}
    config = parse(
        stage.Config, {name: value for name, value in given.items() if name in stage.Config.model_fields} | settings
    )
    torch.manual_seed(0)
    return stage.head(config, Setup(runtime, start, shard))


def make_batch(head, shard, count=3, rows=None):
    sampler = Sampler(shard, Negatives(stage="earlier"), count, None, head.needs_answer)
    return sampler.batch(np.arange(len(shard.data.queries)) if rows is None else rows, np.random.default_rng(0))


def disturb(head):
    """Give zero-initialised layers, such as LoRA's, something to do."""
    torch.manual_seed(1)
    with torch.no_grad():
        for weight in head.parameters():
            if weight.requires_grad and not weight.any():
                weight.normal_(std=0.05)
    return head


@torch.no_grad()
def scores(head, shard, depth=25):
    """A retriever's for all pairs, or a reranker's for the earlier stage's best items."""
    if hasattr(head, "embed"):
        return (head.eval().embed(shard.data, "query") @ head.embed(shard.data, "item").T).cpu().numpy().ravel()
    return head.eval().rescore(shard, slates_of(shard.inputs["earlier"].top(depth).pairs)).pairs["score"].to_numpy()


def gradients(model, losses):
    """The summed loss, and the gradient that it leaves on each weight."""
    model.zero_grad()
    total = 0.0
    for loss in losses:
        value = loss()
        value.backward()
        total += value.item()
    return total, {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def step_gradients(head, batch):
    return gradients(head, head.losses(batch, Process()))


def assert_same_step(ours, reference):
    assert any(gradient.any() for gradient in reference[1].values())
    torch.testing.assert_close(ours, reference, atol=2e-5, rtol=1e-3)


def limit_memory(patch, tokens):
    """Have any encoder's pass over more tokens than this run out of memory."""
    real = Transformer.inputs

    def inputs(self, batch):
        if sum(len(each.ids) for each in batch) > tokens:
            raise torch.OutOfMemoryError
        return real(self, batch)

    patch(Transformer, "inputs", inputs)
