"""MiniLM as a retriever and as a cross-encoder, against sentence-transformers."""

from dataclasses import replace
from functools import partial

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
    CPU,
    FULL,
    SCORING,
    Side,
    fastest,
    our_scoring,
    our_training,
    race,
    their_training,
    timed,
)
from benchmarks.speed.texts import CROSS_ENCODER, ENCODER, rendered
from rankstack.heads.base import Setup
from rankstack.heads.pairwise import Pairwise, PairwiseConfig
from rankstack.heads.two_tower import TwoTower, TwoTowerConfig
from rankstack.tasks.ai4code import AI4Code
from rankstack.tasks.eedi import Eedi

NO_DROPOUT = {"config_kwargs": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}}
SPECIAL_TOKEN = r"\[(?:CLS|SEP|MASK|PAD|UNK)\]"  # in a cell, it is text to rankstack and a token to the peer
BATCH_SIZES = (8, 16, 32, 64, 128)


def two_tower(task, training=None):
    wording = {side: task.wording[side] for side in ("query", "item")}
    return TwoTower(TwoTowerConfig(backbone={"model": ENCODER}, **wording), Setup(CPU, training=training))


def side_texts(head, data, side, keys):
    return rendered(head.embedder.tokenizer, head.templates[side].own_drafts(data, keys))


def two_tower_train(data):
    """No two queries of a sample share an answer, so that the two losses are the same."""
    shard, head, peer = data.eedi, two_tower(Eedi, data.eedi), SentenceTransformer(ENCODER, **NO_DROPOUT)
    labels = shard.data.labels
    distinct = labels.loc[data.eligible].sample(frac=1, random_state=0).drop_duplicates("item")
    samples = distinct.index[: 4 * 3 * 32].to_numpy().reshape(4, 3, 32)

    def in_order(dataset, batch_size, **_):
        return DefaultBatchSampler(range(len(dataset)), batch_size=batch_size, drop_last=False)

    def theirs(steps):
        chosen = labels.loc[steps.ravel()]
        rows = Dataset.from_dict({side: side_texts(head, shard.data, side, chosen[side]) for side in ("query", "item")})
        classes, loss = (
            (SentenceTransformerTrainer, SentenceTransformerTrainingArguments),
            MultipleNegativesRankingLoss(peer),
        )
        return their_training(*classes, 32, rows, {"batch_sampler": in_order}, model=peer, loss=loss)

    ours = Side(head.embedder.backbone.model, our_training(head, data.batches(0)))
    return race(ours, {"SentenceTransformerTrainer": Side(peer[0].auto_model, theirs)}, samples, FULL, tolerance=2e-3)


def encode(data):
    heads, peer = {"eedi": two_tower(Eedi).eval(), "cells": two_tower(AI4Code).eval()}, SentenceTransformer(ENCODER)
    heads["cells"].embedder = heads["eedi"].embedder
    rng, samples = np.random.default_rng(0), []
    for size in (100, 300, 300, 300):
        samples.append([])
        for name, rows in (("eedi", data.eedi.data), ("cells", data.notebooks)):
            for side in ("query", "item"):
                table = rows.table(side)
                table = table.iloc[data.of_length(table)]
                table = table[~table.astype(str).apply(lambda column: column.str.contains(SPECIAL_TOKEN)).any(axis=1)]
                table = table.sample(size, random_state=rng).sort_index()
                part = replace(rows, **{"queries" if side == "query" else "items": table})
                samples[-1].append((heads[name], part, side, side_texts(heads[name], part, side, table.index)))

    def ours(sample):
        with torch.no_grad():
            return np.vstack([head.embed(part, side) for head, part, side, _ in sample])

    def theirs(sample, size):
        return np.vstack([peer.encode(texts, batch_size=size) for *_, texts in sample])

    best = fastest(BATCH_SIZES, lambda size: theirs(samples[0], size))
    peers = {f"SentenceTransformer.encode, batch {best}": Side(peer[0].auto_model, timed(partial(theirs, size=best)))}
    return race(Side(heads["eedi"].embedder.backbone.model, timed(ours)), peers, samples, SCORING, tolerance=1e-4)


def _cross_encoders(training):
    config = PairwiseConfig(backbone={"model": CROSS_ENCODER}, **Eedi.wording)
    return Pairwise(config, Setup(CPU, training=training)), CrossEncoder(CROSS_ENCODER, **NO_DROPOUT)


def cross_encoder_score(data):
    (head, peer), samples = _cross_encoders(None), data.rows(4, 16)
    peers = rerankers.scoring_peer(data, head, peer, samples, BATCH_SIZES)
    return race(our_scoring(data, head), peers, samples, SCORING, tolerance=2e-3)


def cross_encoder_train(data):
    (head, peer), batches = _cross_encoders(data.eedi), data.batches(7)
    ours = Side(head.backbone.model, our_training(head, batches))
    return race(ours, rerankers.training_peer(data, head, peer, batches), data.rows(4, 2, 8), FULL, tolerance=5e-3)
