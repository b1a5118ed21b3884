"""A softmax over all of a notebook's gaps, against nine negatives for each markdown cell."""

import numpy as np
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from benchmarks.speed.encoders import side_texts, two_tower
from benchmarks.speed.race import FULL, Side, our_training, race, their_training
from benchmarks.speed.rig import RIG
from rankstack.core.metrics import pooled
from rankstack.core.shard import Shard
from rankstack.heads.base import EVERY_ITEM
from rankstack.stages.common.search import search_vectors
from rankstack.tasks.ai4code import AI4Code, AI4CodeConfig
from rankstack.trainers.config import TrainConfig
from rankstack.trainers.folds import assign_folds
from rankstack.trainers.negatives import Negatives, Sampler

NEGATIVES, RATE = 9, 5e-5
TRAINED_CELLS = RIG.sized(230, 1500)


def recall_train_longer(data):
    """Too long for a race, and long enough for the taus to say something."""
    return recall_train(data, trained_cells=1600, measured_cells=3000)


def recall_train(data, trained_cells=TRAINED_CELLS, measured_cells=1200):
    """The losses differ, so both sides really train, and their taus on other authors' notebooks are reported."""
    everything = data.notebooks.select(data.notebooks.queries["item_count"] > NEGATIVES)
    held_out = assign_folds(everything.queries["group"], 3) == 0
    train, test = (
        each.select(each.sample(count))
        for each, count in (
            (everything.select(~held_out), trained_cells),
            (everything.select(held_out), measured_cells),
        )
    )
    shard = Shard(train)
    head, peer = two_tower(AI4Code, shard), SentenceTransformer(RIG.encoder, **RIG.loading(True))
    steps = TrainConfig().steps(train.queries["siblings"].to_numpy(), np.ones(len(train.queries)), seed=0)

    def theirs(steps):
        slates = (
            Sampler(shard, Negatives(), NEGATIVES, None).batch(np.concatenate(steps), np.random.default_rng(0)).slates
        )
        columns = {"markdown": side_texts(head, train, "query", [slate.query for slate in slates])}
        for place, items in enumerate(np.array([slate.items for slate in slates]).T):
            columns[f"code {place}"] = side_texts(head, train, "item", items)
        classes, loss = (
            (SentenceTransformerTrainer, SentenceTransformerTrainingArguments),
            MultipleNegativesRankingLoss(peer),
        )
        return their_training(*classes, 32, Dataset.from_dict(columns), {"learning_rate": RATE}, model=peer, loss=loss)

    def tau(embed):
        with torch.no_grad():
            return pooled(
                AI4Code(AI4CodeConfig()).measure(test, search_vectors(test, embed("query"), embed("item"), 0.05, None))
            )

    untuned = tau(lambda side: head.embed(test, side))
    batches = Sampler(shard, Negatives(), EVERY_ITEM, None).batch
    ours = Side(head.embedder.backbone.model, our_training(head, batches, RATE))
    peers = {"SentenceTransformerTrainer, 9 negatives": Side(peer[0].auto_model, theirs)}
    found = race(ours, peers, [steps[:1], steps[1::2], steps[2::2]], FULL, tolerance=None)
    return found | {
        "untuned_metric": untuned,
        "metric": tau(lambda side: head.embed(test, side)),
        "peer_metric": tau(
            lambda side: peer.encode(
                side_texts(head, test, side, test.table(side).index), convert_to_tensor=True, normalize_embeddings=True
            )
        ),
    }
