"""SmolLM2 as a pairwise and as a listwise reranker."""

import numpy as np
import peft
import torch
import transformers
from sentence_transformers import CrossEncoder

from benchmarks.speed import flag_embedding, rerankers
from benchmarks.speed.race import CPU, LORA, SCORING, Side, our_scoring, our_training, race, their_training
from benchmarks.speed.texts import CANDIDATES, LANGUAGE_MODEL
from rankstack.heads.base import Setup
from rankstack.heads.listwise import Listwise, ListwiseConfig
from rankstack.heads.pairwise import Pairwise, PairwiseConfig
from rankstack.tasks.eedi import Eedi

BACKBONE = {"model": LANGUAGE_MODEL, "lora": {}}
BATCH_SIZES = (5, 25)


def _adapter():
    return peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")


def _pairwise(training):
    config = PairwiseConfig(backbone=BACKBONE, **Eedi.wording)
    head = Pairwise(config, Setup(CPU, training=training))
    peer = CrossEncoder(LANGUAGE_MODEL, model_kwargs={"dtype": torch.float32})
    peer[1].true_token_id, peer[1].false_token_id = head.answer_ids
    message = (
        f"{config.instruction}\n\n{{{{ messages[0].content }}}}\n\n{config.question}{{{{ messages[-1].content }}}}"
    )
    chat = peer.tokenizer.apply_chat_template(
        [{"role": "user", "content": message}], tokenize=False, add_generation_prompt=True
    )
    peer.tokenizer.chat_template = chat + "{{ '' }}"
    if training:
        peer.add_adapter(_adapter())
    return head, peer


def pairwise_score(data):
    (head, peer), rows = _pairwise(None), data.rows(5)
    samples = [rows[:1], *rows[1:].reshape(2, 2)]
    peers = rerankers.scoring_peer(data, head, peer, samples, BATCH_SIZES)
    peers |= flag_embedding.scoring_peer(data, head, samples, BATCH_SIZES)
    return race(our_scoring(data, head), peers, samples, SCORING, tolerance=2e-3)


def pairwise_train(data):
    (head, peer), batches = _pairwise(data.eedi), data.batches(CANDIDATES - 1)
    peers = rerankers.training_peer(data, head, peer, batches)
    peers |= flag_embedding.training_peer(data, head, _adapter(), batches)
    ours = Side(head.backbone.model, our_training(head, batches))
    return race(ours, peers, data.rows(3, 1, 1), LORA, tolerance=5e-3)


def listwise_train(data):
    """Both sides see the same options in the same order. The peer's loss is over the letters too, so the two agree."""
    config = ListwiseConfig(backbone=BACKBONE, options=CANDIDATES, min_options=CANDIDATES, **Eedi.wording)
    head, batches = Listwise(config, Setup(CPU, training=data.eedi)), data.batches(CANDIDATES - 1)
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32, use_cache=False)
    peer, pad = peft.get_peft_model(model, _adapter()), transformers.DataCollatorForSeq2Seq(head.tokenizer.pretrained)

    def answer_loss(outputs, labels, **_):
        answers = labels[:, 1:] != -100
        letters = (labels[:, 1:][answers, None] == torch.tensor(head.letter_ids)).float()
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
    rows = data.rows(9)
    return race(ours, peers, [rows[None, :1], *rows[1:].reshape(2, 1, 4)], LORA, tolerance=5e-3)
