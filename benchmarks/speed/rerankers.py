"""sentence-transformers' CrossEncoder, as the peer of both a cross-encoder and a language model."""

import torch
from datasets import Dataset
from sentence_transformers import CrossEncoderTrainer, CrossEncoderTrainingArguments
from sentence_transformers.cross_encoder.losses import ListNetLoss

from benchmarks.speed.race import Side, at_best_batch, in_passes, their_training
from benchmarks.speed.rig import RIG
from benchmarks.speed.texts import pair_texts, slate_texts


def scoring_peer(data, head, peer, samples, batch_sizes):
    pairs = pair_texts(head, data, samples)

    def score(rows, size):
        return peer.predict(pairs(rows), batch_size=size, activation_fn=torch.nn.Identity())

    return at_best_batch("CrossEncoder.predict", peer.model, score, samples[0], batch_sizes)


def training_peer(data, head, peer, batches, queries_held):
    """ListNet with one label far above the others is the softmax cross-entropy that rankstack uses."""

    def train(steps):
        slates = [slate for rows in steps for slate in batches(rows).slates]
        queries, candidates = slate_texts(head, data, slates)
        labels = [100 * slate.target for slate in slates]
        rows = Dataset.from_dict({"query": queries, "docs": candidates, "labels": labels})
        passes = in_passes(len(steps[0]), queries_held)
        # A CPU gains more from having no padding, a query at a time, than from a large batch.
        loss = ListNetLoss(peer, mini_batch_size=len(slates[0].items) * RIG.sized(1, queries_held))
        classes = CrossEncoderTrainer, CrossEncoderTrainingArguments
        return their_training(*classes, len(steps[0]), rows, passes, model=peer, loss=loss)

    return {"CrossEncoderTrainer": Side(peer.model, train)}
