"""SmolLM2 as a pairwise and as a listwise reranker."""

import numpy as np
import peft
import torch
import transformers
from sentence_transformers import CrossEncoder

from benchmarks.speed import rerankers
from benchmarks.speed.race import CPU, LORA, Side, our_training, race, their_training
from benchmarks.speed.texts import CANDIDATES
from rankstack.heads.base import Setup
from rankstack.heads.listwise import Listwise, ListwiseConfig
from rankstack.heads.pairwise import Pairwise, PairwiseConfig
from rankstack.tasks.eedi import Eedi

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BACKBONE = {"model": MODEL, "lora": {}}


def _adapter():
    return peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")


def _pairwise(training):
    config = PairwiseConfig(backbone=BACKBONE, **Eedi.wording)
    head, peer = (
        Pairwise(config, Setup(CPU, training=training)),
        CrossEncoder(MODEL, model_kwargs={"dtype": torch.float32}),
    )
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
    rows = data.rows(13)
    return rerankers.score(data, *_pairwise(None), [rows[:1], *rows[1:].reshape(3, 4)], (4, 8, 25))


def pairwise_train(data):
    rows = data.rows(5)
    return rerankers.train(
        data, *_pairwise(data.eedi), [rows[None, :1], *rows[1:].reshape(2, 1, 2)], CANDIDATES - 1, LORA
    )


def listwise_train(data):
    """Both sides see the same options in the same order. The peer's loss is over the letters too, so the two agree."""
    config = ListwiseConfig(backbone=BACKBONE, options=CANDIDATES, min_options=CANDIDATES, **Eedi.wording)
    head, batches = Listwise(config, Setup(CPU, training=data.eedi)), data.batches(CANDIDATES - 1)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)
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

    sides, rows = (Side(head.backbone.model, our_training(head, batches)), Side(model, theirs)), data.rows(13)
    return race("transformers.Trainer", *sides, [rows[None, :1], *rows[1:].reshape(3, 1, 4)], LORA, tolerance=5e-3)
