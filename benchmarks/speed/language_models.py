"""A language model as a pairwise and as a listwise reranker."""

import numpy as np
import peft
import torch
import transformers
from sentence_transformers import CrossEncoder

from benchmarks.speed import flag_embedding, rerankers
from benchmarks.speed.race import LORA, SCORING, Side, our_scoring, our_training, race, their_training
from benchmarks.speed.rig import RIG
from benchmarks.speed.texts import CANDIDATES, chat_prompt
from rankstack.heads.base import Setup
from rankstack.heads.listwise import Listwise, ListwiseConfig
from rankstack.heads.pairwise import Pairwise, PairwiseConfig
from rankstack.tasks.eedi import Eedi

BACKBONE = {"model": RIG.language_model, "lora": {}}
BATCH_SIZES = RIG.sized((5, 13, 25), (25, 50, 100, 200))
QUERIES_HELD = 2  # by a peer in training, each with all its candidates: more would overfill an 80 GB GPU


def _adapter():
    return peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")


def _pairwise(training):
    config = PairwiseConfig(backbone=BACKBONE, **Eedi.wording)
    head = Pairwise(config, Setup(RIG.runtime, training=training))
    peer = CrossEncoder(RIG.language_model, model_kwargs={"dtype": RIG.dtype})
    peer[1].true_token_id, peer[1].false_token_id = head.answer_ids
    peer.tokenizer.chat_template = (
        chat_prompt(head, "{{ messages[0].content }}", "{{ messages[-1].content }}") + "{{ '' }}"
    )
    if training:
        peer.add_adapter(_adapter())
    return head, peer


def pairwise_score(data):
    head, peer = _pairwise(None)
    first, *rest = data.rows(*RIG.sized((5, 2), (4, 64)))
    samples = [first[: RIG.sized(1, 32)], *rest]
    peers = rerankers.scoring_peer(data, head, peer, samples, BATCH_SIZES)
    peers |= flag_embedding.scoring_peer(data, head, samples, BATCH_SIZES)
    return race(our_scoring(data, head), peers, samples, SCORING, tolerance=RIG.sized(2e-3, 0.25))


def pairwise_train(data):
    (head, peer), batches = _pairwise(data.eedi), data.batches(CANDIDATES - 1)
    peers = rerankers.training_peer(data, head, peer, batches, QUERIES_HELD)
    peers |= flag_embedding.training_peer(data, head, _adapter(), batches, QUERIES_HELD)
    ours = Side(head.backbone.model, our_training(head, batches))
    return race(ours, peers, data.rows(*RIG.sized((3, 1, 1), (3, 4, 8))), LORA, tolerance=RIG.sized(5e-3, 0.05))


def listwise_train(data):
    """Both sides see the same options in the same order. The peer's loss is over the letters too, so the two agree."""
    config = ListwiseConfig(backbone=BACKBONE, options=CANDIDATES, min_options=CANDIDATES, **Eedi.wording)
    head, batches = Listwise(config, Setup(RIG.runtime, training=data.eedi)), data.batches(CANDIDATES - 1)
    model = transformers.AutoModelForCausalLM.from_pretrained(RIG.language_model, dtype=RIG.dtype, use_cache=False)
    peer, pad = peft.get_peft_model(model, _adapter()), transformers.DataCollatorForSeq2Seq(head.tokenizer.pretrained)

    def answer_loss(outputs, labels, **_):
        answers = labels[:, 1:] != -100
        letters = (labels[:, 1:][answers, None] == labels.new_tensor(head.letter_ids)).float()
        return torch.nn.functional.cross_entropy(outputs.logits[:, :-1][answers][:, head.letter_ids], letters)

    def theirs(steps):
        slates = [slate for rows in steps for slate in head.dealt(batches(rows)).slates]
        examples = []
        for (prompt,), slate in zip(head.sequences(data.eedi.data, slates, training=True), slates, strict=True):
            answer = head.letter_ids[np.argmax(slate.target)]
            examples.append({"input_ids": [*prompt.ids, answer], "labels": [-100] * len(prompt.ids) + [answer]})
        parts = {"model": peer, "data_collator": pad, "compute_loss_func": answer_loss}
        return their_training(transformers.Trainer, transformers.TrainingArguments, len(steps[0]), examples, **parts)

    ours, peers = Side(head.backbone.model, our_training(head, batches)), {"transformers.Trainer": Side(model, theirs)}
    first, *rest = data.rows(*RIG.sized((3, 1, 4), (3, 12, 8)))
    return race(ours, peers, [first[:2, : RIG.sized(1, 8)], *rest], LORA, tolerance=RIG.sized(5e-3, 0.05))
