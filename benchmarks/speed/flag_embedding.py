"""FlagEmbedding's LLM reranker, given the very tokens of rankstack's prompt.

It joins a query, a passage and a prompt with line breaks, after the first token. So the bundled prompt is cut at
two of its own line breaks.
"""

import tempfile
from pathlib import Path

import pandas as pd
import peft
import torch
import transformers
from FlagEmbedding import FlagLLMReranker
from FlagEmbedding.abc.finetune.reranker import (
    AbsLLMRerankerCollator,
    AbsLLMRerankerTrainDataset,
    AbsRerankerDataArguments,
    AbsRerankerTrainingArguments,
)
from FlagEmbedding.finetune.reranker.decoder_only.base import CrossDecoderModel, DecoderOnlyRerankerTrainer

from benchmarks.speed.race import Side, at_best_batch, in_passes, their_training
from benchmarks.speed.rig import RIG
from benchmarks.speed.texts import chat_prompt, pair_texts, slate_texts

NO_LIMIT = {"query_max_len": 1024, "passage_max_len": 1024}


class Prompt:
    def __init__(self, head):
        before, after = chat_prompt(head, "{0}", "{1}").removeprefix(head.tokenizer.pretrained.bos_token).split("{1}")
        (query, label), (ending, self.closing) = before.rsplit("\n", 1), after.split("\n", 1)
        self.query, self.passage = query.format, f"{label}{{}}{ending}".format


def scoring_peer(data, head, samples, batch_sizes):
    prompt = Prompt(head)
    plain = {"query_instruction_for_rerank": None, "passage_instruction_for_rerank": None}
    half = {"use_bf16": RIG.dtype == torch.bfloat16, "use_fp16": RIG.dtype == torch.float16}
    peer = FlagLLMReranker(
        RIG.language_model, devices=RIG.device, prompt=prompt.closing, max_length=1024, **plain | half
    )
    _answer_yes_minus_no(peer.model, head)
    pairs = pair_texts(head, data, samples, prompt.query, prompt.passage)

    def score(rows, size):
        return peer.compute_score(pairs(rows), batch_size=size)

    return at_best_batch("FlagLLMReranker", peer.model, score, samples[0], batch_sizes)


def training_peer(data, head, adapter, batches, queries_held):
    name, prompt = RIG.language_model, Prompt(head)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=RIG.dtype, use_cache=False)
    _answer_yes_minus_no(model, head)
    adapted = peft.get_peft_model(model, adapter)

    def train(steps):
        queries, candidates = slate_texts(head, data, [slate for rows in steps for slate in batches(rows).slates])
        passages = [list(map(prompt.passage, items)) for items in candidates]
        rows = pd.DataFrame({"query": map(prompt.query, queries), "prompt": prompt.closing})
        rows = rows.assign(pos=[each[:1] for each in passages], neg=[each[1:] for each in passages])
        passes = in_passes(len(steps[0]), queries_held)
        with tempfile.TemporaryDirectory() as folder:
            rows.to_json(file := Path(folder, "rows.jsonl"), orient="records", lines=True)
            arguments = AbsRerankerDataArguments([str(file)], folder, len(passages[0]), **NO_LIMIT)
            return their_training(
                DecoderOnlyRerankerTrainer,
                AbsRerankerTrainingArguments,
                len(steps[0]),
                AbsLLMRerankerTrainDataset(arguments, tokenizer),
                passes,
                model=CrossDecoderModel(adapted, tokenizer, passes["per_device_train_batch_size"]),
                data_collator=AbsLLMRerankerCollator(tokenizer, **NO_LIMIT),
            )

    return {"FlagEmbedding's DecoderOnlyRerankerTrainer": Side(model, train)}


def _answer_yes_minus_no(model, head):
    """FlagEmbedding reads the logit of Yes alone. With this row changed, both sides give the same scores."""
    (yes, no), weight = head.answer_ids, model.lm_head.weight.detach().clone()
    weight[yes] -= weight[no]
    model.lm_head.weight = torch.nn.Parameter(weight)
