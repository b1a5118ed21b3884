"""The races that a cross-encoder and a language model both run against sentence-transformers' CrossEncoder."""

import torch
from datasets import Dataset
from sentence_transformers import CrossEncoderTrainer, CrossEncoderTrainingArguments
from sentence_transformers.cross_encoder.losses import ListNetLoss

from benchmarks.speed.race import SCORING, Side, fastest, our_training, race, their_training, timed
from benchmarks.speed.texts import pair_texts, slate_texts


def score(data, head, peer, samples, batch_sizes):
    shard = data.eedi
    pairs = {tuple(rows): pair_texts(head, shard.data, [data.slates[row] for row in rows]) for rows in samples}

    def ours(rows):
        with torch.no_grad():
            return head.eval().rescore(shard, [data.slates[row] for row in rows]).pairs["score"].to_numpy()

    def theirs(rows, size):
        return peer.predict(pairs[tuple(rows)], batch_size=size, activation_fn=torch.nn.Identity())

    best = fastest(batch_sizes, lambda size: theirs(samples[0], size))
    sides = Side(head.backbone.model, timed(ours)), Side(peer.model, timed(lambda rows: theirs(rows, best)))
    return race(f"CrossEncoder.predict, batch {best}", *sides, samples, SCORING, tolerance=2e-3)


def train(data, head, peer, samples, negatives, passes):
    """ListNet with one label far above the others is the softmax cross-entropy that rankstack uses."""
    batches = data.batches(negatives)

    def theirs(steps):
        slates = [slate for rows in steps for slate in batches(rows).slates]
        queries, candidates = slate_texts(head, data.eedi.data, slates)
        rows = Dataset.from_dict(
            {"query": queries, "docs": candidates, "labels": [100 * each.target for each in slates]}
        )
        loss = ListNetLoss(peer, mini_batch_size=negatives + 1)  # a query at a time, which needs next to no padding
        return their_training(
            CrossEncoderTrainer, CrossEncoderTrainingArguments, len(steps[0]), rows, model=peer, loss=loss
        )

    sides = Side(head.backbone.model, our_training(head, batches)), Side(peer.model, theirs)
    return race("CrossEncoderTrainer", *sides, samples, passes, tolerance=5e-3)
