"""An encoder as a retriever and as a cross-encoder, against sentence-transformers."""

from dataclasses import replace

import numpy as np
import torch
from datasets import Dataset
from sentence_transformers import (
    CrossEncoder,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.base.sampler import DefaultBatchSampler
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from benchmarks.speed import rerankers
from benchmarks.speed.race import (
    FULL,
    SCORING,
    Side,
    at_best_batch,
    our_scoring,
    our_training,
    race,
    their_training,
    timed,
)
from benchmarks.speed.rig import RIG
from benchmarks.speed.texts import rendered
from rankstack.heads.base import Setup
from rankstack.heads.pairwise import Pairwise, PairwiseConfig
from rankstack.heads.two_tower import TwoTower, TwoTowerConfig
from rankstack.tasks.ai4code import AI4Code
from rankstack.tasks.eedi import Eedi

SPECIAL_TOKEN = r"\[(?:CLS|SEP|MASK|PAD|UNK)\]"  # in a cell, it is text to rankstack and a token to the peer


def two_tower(task, training=None, **backbone):
    wording = {side: task.wording[side] for side in ("query", "item")}
    config = TwoTowerConfig(backbone={"model": RIG.encoder} | backbone, **wording)
    return TwoTower(config, Setup(RIG.runtime, training=training))


def side_texts(head, data, side, keys):
    return rendered(head.embedder.tokenizer, head.templates[side].own_drafts(data, keys))


def two_tower_train_with(encoder, data):
    with RIG.as_in_recipes(encoder):
        return two_tower_train(data, steps_on_a_cpu=3 if encoder == "minilm" else 1)


def encode_with(encoder, data):
    with RIG.as_in_recipes(encoder):
        return encode(data, texts_on_a_cpu=300 if encoder == "minilm" else 48)


def two_tower_train(data, batch_size=32, steps_on_a_cpu=3):
    """No two queries of a step share an answer, so that the two losses are the same."""
    shard, head, peer = data.eedi, two_tower(Eedi, data.eedi), SentenceTransformer(RIG.encoder, **RIG.loading(True))
    labels = shard.data.labels
    eligible, rng = labels.loc[data.eligible], np.random.default_rng(0)

    def step():
        return eligible.sample(frac=1, random_state=rng).drop_duplicates("item").index[:batch_size]

    samples = np.array([[step() for _ in range(RIG.sized(steps_on_a_cpu, 24))] for _ in range(4)])

    def in_order(dataset, batch_size, **_):
        return DefaultBatchSampler(range(len(dataset)), batch_size=batch_size, drop_last=False)

    def theirs(steps):
        chosen = labels.loc[steps.ravel()]
        rows = Dataset.from_dict({side: side_texts(head, shard.data, side, chosen[side]) for side in ("query", "item")})
        classes, loss = (
            (SentenceTransformerTrainer, SentenceTransformerTrainingArguments),
            MultipleNegativesRankingLoss(peer),
        )
        return their_training(*classes, batch_size, rows, {"batch_sampler": in_order}, model=peer, loss=loss)

    ours = Side(head.embedder.backbone.model, our_training(head, data.batches(0)))
    peers = {"SentenceTransformerTrainer": Side(peer[0].auto_model, theirs)}
    return race(ours, peers, samples, FULL, tolerance=RIG.tolerance(2e-3, 0.02))


def encode(data, texts_on_a_cpu=300):
    heads = {"eedi": two_tower(Eedi).eval(), "cells": two_tower(AI4Code).eval()}
    peer = SentenceTransformer(RIG.encoder, **RIG.loading())
    heads["cells"].embedder = heads["eedi"].embedder
    rng, samples = np.random.default_rng(0), []
    for size in RIG.sized((texts_on_a_cpu // 3, *[texts_on_a_cpu] * 3), (2500,) * 4):
        samples.append([])
        for name, rows in (("eedi", data.eedi.data), ("cells", data.notebooks)):
            for side in ("query", "item"):
                table = rows.table(side)
                table = table.iloc[data.of_length(table)]
                table = table[~table.astype(str).apply(lambda column: column.str.contains(SPECIAL_TOKEN)).any(axis=1)]
                table = table.sample(min(size, len(table)), random_state=rng).sort_index()
                part = replace(rows, **{"queries" if side == "query" else "items": table})
                samples[-1].append((heads[name], part, side, side_texts(heads[name], part, side, table.index)))

    def ours(sample):
        with torch.no_grad():
            return np.vstack([head.embed(part, side).cpu() for head, part, side, _ in sample])

    def theirs(sample, size):
        return np.vstack([peer.encode(texts, batch_size=size, normalize_embeddings=True) for *_, texts in sample])

    peers = at_best_batch("SentenceTransformer.encode", peer[0].auto_model, theirs, samples[0], RIG.batch_sizes)
    own = Side(heads["eedi"].embedder.backbone.model, timed(ours))
    return race(own, peers, samples, SCORING, tolerance=RIG.tolerance(1e-4, 0.01))


def _cross_encoders(training):
    config = PairwiseConfig(backbone={"model": RIG.cross_encoder}, **Eedi.wording)
    return Pairwise(config, Setup(RIG.runtime, training=training)), CrossEncoder(
        RIG.cross_encoder, **RIG.loading(bool(training))
    )


def cross_encoder_score(data):
    (head, peer), samples = _cross_encoders(None), data.rows(4, RIG.sized(16, 512))
    peers = rerankers.scoring_peer(data, head, peer, samples, RIG.batch_sizes)
    return race(our_scoring(data, head), peers, samples, SCORING, tolerance=RIG.sized(2e-3, 0.1))


def cross_encoder_train(data):
    (head, peer), batches = _cross_encoders(data.eedi), data.batches(7)
    ours = Side(head.backbone.model, our_training(head, batches))
    samples = data.rows(4, *RIG.sized((2, 8), (12, 32)))
    peers = rerankers.training_peer(data, head, peer, batches, queries_held=32)
    return race(ours, peers, samples, FULL, tolerance=RIG.sized(5e-3, 0.02))
