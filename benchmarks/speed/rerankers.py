"""sentence-transformers' CrossEncoder, as the peer of both a cross-encoder and a language model."""

from functools import partial

import torch
from datasets import Dataset
from sentence_transformers import CrossEncoderTrainer, CrossEncoderTrainingArguments
from sentence_transformers.cross_encoder.losses import ListNetLoss

from benchmarks.speed.race import Side, fastest, their_training, timed
from benchmarks.speed.texts import pair_texts, slate_texts


def scoring_peer(data, head, peer, samples, batch_sizes):
    pairs = {tuple(rows): pair_texts(head, data, rows) for rows in samples}

    def score(rows, size):
        return peer.predict(pairs[tuple(rows)], batch_size=size, activation_fn=torch.nn.Identity())

    best = fastest(batch_sizes, partial(score, samples[0]))
    return {f"CrossEncoder.predict, batch {best}": Side(peer.model, timed(partial(score, size=best)))}


def training_peer(data, head, peer, batches):
    """ListNet with one label far above the others is the softmax cross-entropy that rankstack uses."""

    def train(steps):
        slates = [slate for rows in steps for slate in batches(rows).slates]
        queries, candidates = slate_texts(head, data, slates)
        labels = [100 * slate.target for slate in slates]
        rows = Dataset.from_dict({"query": queries, "docs": candidates, "labels": labels})
        loss = ListNetLoss(peer, mini_batch_size=len(slates[0].items))  # a query at a time needs next to no padding
        classes = CrossEncoderTrainer, CrossEncoderTrainingArguments
        return their_training(*classes, len(steps[0]), rows, model=peer, loss=loss)

    return {"CrossEncoderTrainer": Side(peer.model, train)}
