"""The usual sentence-transformers baseline. python -m benchmarks.speed.eedi_baseline EEDI SUBMISSION"""

import sys
from pathlib import Path

import pandas as pd
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
    util,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

QUERY = "{SubjectName}. {ConstructName}.\n{QuestionText}\nCorrect: {correct}\nWrong: {wrong}"


def main(folder, submission):
    catalogue = pd.read_csv(folder / "misconception_mapping.csv", index_col=0)["MisconceptionName"]
    train, test = _wrong_answers(folder / "train.csv").dropna(), _wrong_answers(folder / "test.csv")
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    arguments = SentenceTransformerTrainingArguments(
        str(submission.parent),
        num_train_epochs=2,
        per_device_train_batch_size=32,
        learning_rate=1e-4,
        batch_sampler="no_duplicates",
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    rows = Dataset.from_dict({"anchor": train["text"], "positive": catalogue[train["label"].astype(int)]})
    SentenceTransformerTrainer(model, arguments, rows, loss=MultipleNegativesRankingLoss(model)).train()
    hits = util.semantic_search(model.encode(list(test["text"])), model.encode(list(catalogue)), top_k=25)
    rankings = [" ".join(str(catalogue.index[hit["corpus_id"]]) for hit in each) for each in hits]
    pd.DataFrame({"QuestionId_Answer": test["id"], "MisconceptionId": rankings}).to_csv(submission, index=False)


def _wrong_answers(path):
    rows = []
    for question in pd.read_csv(path, keep_default_na=False, na_values=[""]).to_dict("records"):
        correct = question[f"Answer{question['CorrectAnswer']}Text"]
        for letter in "ABCD".replace(question["CorrectAnswer"], ""):
            text = QUERY.format(**question, correct=correct, wrong=question[f"Answer{letter}Text"])
            rows.append((f"{question['QuestionId']}_{letter}", text, question.get(f"Misconception{letter}Id")))
    return pd.DataFrame(rows, columns=["id", "text", "label"])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
