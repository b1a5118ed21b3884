"""Packed pairwise LLM reranking against one pair a sequence. python -m benchmarks.llm_pairwise EEDI_DIR

Both sides use the same model, text, bundled prompt, float32 and threads. They alternate after a warm-up, and
their outputs have to agree. Timings include tokenising.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import CrossEncoder

from rankstack.backbones.runtime import Runtime
from rankstack.core.shard import Shard
from rankstack.heads.base import Process, Setup
from rankstack.heads.pairwise import Pairwise, PairwiseConfig
from rankstack.stages.lexical import LexicalConfig, Matcher
from rankstack.stages.shortlist import slates_of
from rankstack.tasks.eedi import Eedi, EediConfig
from rankstack.trainers.negatives import Negatives, Sampler

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CANDIDATES = 25
SCORED_QUERIES, TRAINED_QUERIES, ROUNDS = 6, 2, 3
PEER_BATCH_SIZES = (4, 8, 16, 25)


def timed(work, *arguments):
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def report(name, ours, theirs, queries):
    ratios = ", ".join(f"{b / a:.2f}" for a, b in zip(ours, theirs, strict=True))
    speeds = f"{queries / sum(ours):.2f} against {queries / sum(theirs):.2f} queries a second"
    print(f"{name}: {sum(theirs) / sum(ours):.2f}x ({speeds}; by round {ratios})")


def texts(head, data, slates):
    """The pairs as the peer takes them, with each field cut to the same token budget."""
    drafts = [each for query, items in head.drafts(data, slates, False) for item in items for each in (query, item)]
    cut = head.tokenizer.pretrained.batch_decode(head.tokenizer.bare(drafts))
    return list(zip(cut[::2], cut[1::2], strict=True))


def scoring(shard, config, rounds):
    head, peer = Pairwise(config, Setup(Runtime())), CrossEncoder(MODEL, model_kwargs={"dtype": torch.float32})
    peer[1].true_token_id, peer[1].false_token_id = head.answer_ids
    message = f"{config.instruction}\n\n{{{{ messages[0].content }}}}\n\n{config.question}{{{{ messages[1].content }}}}"
    chat = [{"role": "user", "content": message}]
    peer.tokenizer.chat_template = (
        peer.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) + "{{ '' }}"
    )
    slates = slates_of(shard.inputs["words"].top(CANDIDATES).pairs)

    def ours(chosen):
        with torch.no_grad():
            return head.rescore(shard, chosen).pairs["score"].to_numpy()

    def theirs(chosen, size):
        return peer.predict(texts(head, shard.data, chosen), batch_size=size, activation_fn=torch.nn.Identity())

    ours(slates[:1]), theirs(slates[:1], 8)
    best = min(PEER_BATCH_SIZES, key=lambda size: timed(theirs, slates[:1], size)[0])
    seconds = []
    for rows in rounds[:, :SCORED_QUERIES]:
        chosen = [slates[row] for row in rows]
        (a, found), (b, expected) = timed(ours, chosen), timed(theirs, chosen, best)
        np.testing.assert_allclose(found, expected, atol=2e-3)
        seconds.append((a, b))
    report(
        f"scoring, against CrossEncoder.predict at batch {best}", *zip(*seconds, strict=True), SCORED_QUERIES * ROUNDS
    )


def training(shard, config, rounds):
    head = Pairwise(config, Setup(Runtime(), training=shard)).train()
    model, sampler = (
        head.backbone.model,
        Sampler(shard, Negatives(stage="words", depth=CANDIDATES), CANDIDATES - 1, None),
    )
    weights = [weight for weight in head.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=0, fused=True)

    def step(plan, batch):
        optimizer.zero_grad()
        for loss in plan(batch):
            loss().backward()
        optimizer.step()
        return torch.cat([weight.grad.flatten() for weight in weights])

    def packed(batch):
        return head.losses(batch, Process())

    def plain(batch):
        """The same model and adapter, with a query's pairs as one padded batch and only the last logits."""
        tokenizer = head.tokenizer.pretrained

        def loss(sequences):
            inputs = tokenizer.pad(
                {"input_ids": [each.ids for each in sequences]}, padding_side="left", return_tensors="pt"
            )
            yes, no = model(**inputs, logits_to_keep=1).logits[:, -1, head.answer_ids].unbind(1)
            return -(yes - no).log_softmax(0)[0] / len(batch.slates)

        return [lambda each=each: loss(each) for each in head.sequences(shard.data, batch.slates, True)]

    batches = [sampler.batch(rows, np.random.default_rng(0)) for rows in ([0], *rounds[:, :TRAINED_QUERIES])]
    seconds = []
    for batch in batches:
        (a, found), (b, expected) = timed(step, packed, batch), timed(step, plain, batch)
        assert (found - expected).norm() < 1e-2 * expected.norm()
        seconds.append((a, b))
    report("a LoRA step, against one pair a sequence", *zip(*seconds[1:], strict=True), TRAINED_QUERIES * ROUNDS)


def main(folder):
    data = Eedi(EediConfig()).read_train(folder).labelled()
    words = LexicalConfig(kind="lexical", query=Eedi.wording["query"], item=Eedi.wording["item"])
    shard = Shard(data, {"words": Matcher(words, 1)(Shard(data))})
    config = PairwiseConfig(backbone={"model": MODEL, "lora": {}}, **Eedi.wording)
    # Queries from different questions: siblings would share more, and so flatter the packed side.
    rounds = np.random.default_rng(0).choice(len(data.queries), (ROUNDS, SCORED_QUERIES), replace=False)
    scoring(shard, config, rounds)
    training(shard, config, rounds)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
