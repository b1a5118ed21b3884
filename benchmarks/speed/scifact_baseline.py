"""The usual script: tune a bi-encoder, fuse it with BM25, and cross-encode the best 100.

python -m benchmarks.speed.scifact_baseline SCIFACT RUN_FILE
"""

import sys
from collections import Counter
from pathlib import Path

import bm25s
import pandas as pd
import Stemmer
import torch
from datasets import Dataset
from sentence_transformers import (
    CrossEncoder,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
    util,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

DEPTH, RANK_OFFSET = 100, 60


def main(folder, output):
    corpus, queries = (
        pd.read_json(folder / f"{name}.jsonl", lines=True, dtype=str).set_index("_id") for name in ("corpus", "queries")
    )
    train, test = (pd.read_csv(folder / f"qrels/{name}.tsv", sep="\t", dtype=str) for name in ("train", "test"))
    documents, asked = corpus["title"] + " " + corpus["text"], queries["text"][test["query-id"].unique()]

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    arguments = SentenceTransformerTrainingArguments(
        str(output.parent),
        num_train_epochs=1,
        per_device_train_batch_size=32,
        batch_sampler="no_duplicates",
        save_strategy="no",
        report_to=[],
        use_cpu=not torch.cuda.is_available(),
    )
    pairs = {"anchor": list(queries["text"][train["query-id"]]), "positive": list(documents[train["corpus-id"]])}
    loss = MultipleNegativesRankingLoss(model)
    SentenceTransformerTrainer(model, arguments, Dataset.from_dict(pairs), loss=loss).train()
    dense = util.semantic_search(model.encode(list(asked)), model.encode(list(documents)), top_k=DEPTH)

    stemmer, index = Stemmer.Stemmer("english"), bm25s.BM25(k1=1.2)
    index.index(bm25s.tokenize(list(documents), stemmer=stemmer))
    lexical = index.retrieve(bm25s.tokenize(list(asked), stemmer=stemmer), k=DEPTH).documents

    reranker, lines = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2"), []
    for (name, text), hits, matches in zip(asked.items(), dense, lexical, strict=True):
        fused = Counter()
        for ranking in ([hit["corpus_id"] for hit in hits], matches):
            fused.update({row: 1 / (RANK_OFFSET + rank) for rank, row in enumerate(ranking, 1)})
        best = documents.iloc[[row for row, _ in fused.most_common(DEPTH)]]
        for rank, hit in enumerate(reranker.rank(text, list(best), batch_size=4), 1):
            lines.append(f"{name} Q0 {best.index[hit['corpus_id']]} {rank} {hit['score']} script\n")
    output.write_text("".join(lines))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
