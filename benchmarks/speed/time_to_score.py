"""From nothing to a submission as good as the usual sentence-transformers baseline's, each side as a command.

python -m benchmarks.speed.time_to_score EEDI SUBMISSION runs that baseline.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.speed.race import timed

RECIPE = "eedi/quick"
BASELINE_QUERY = "{SubjectName}. {ConstructName}.\n{QuestionText}\nCorrect: {correct}\nWrong: {wrong}"


def time_to_score(data):
    """The folder needs a solution.csv. Both sides compute in float32."""
    folder = data.eedi_folder
    with tempfile.TemporaryDirectory() as work:
        settings = [f"data={folder}", f"output={work}/run", f"cache={work}/cache", "runtime.precision=fp32"]
        seconds = _seconds("rankstack", "run", RECIPE, *settings)
        peer_seconds = _seconds(__name__, folder, f"{work}/peer.csv")
        ours, theirs = (_map(folder / "solution.csv", f"{work}/{name}.csv") for name in ("run/submission", "peer"))
    found = {"ratio": peer_seconds / seconds, "seconds": seconds, "peer_seconds": peer_seconds}
    return {"peer": "sentence-transformers, 2 epochs", **found, "metric": ours, "peer_metric": theirs}


def _seconds(*module_and_arguments):
    return timed(lambda: subprocess.run([sys.executable, "-m", *module_and_arguments], check=True))()[0]


def _map(solution, submission):
    truth, guessed = (pd.read_csv(path, dtype=str, index_col=0)["MisconceptionId"] for path in (solution, submission))
    rankings = guessed[truth.index].str.split()
    return sum(1 / (ids.index(key) + 1) for key, ids in zip(truth, rankings, strict=True) if key in ids) / len(truth)


def baseline(folder, submission):
    from datasets import Dataset
    from sentence_transformers import (
        SentenceTransformer,
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
        util,
    )
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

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
            text = BASELINE_QUERY.format(**question, correct=correct, wrong=question[f"Answer{letter}Text"])
            rows.append((f"{question['QuestionId']}_{letter}", text, question.get(f"Misconception{letter}Id")))
    return pd.DataFrame(rows, columns=["id", "text", "label"])


if __name__ == "__main__":
    baseline(*map(Path, sys.argv[1:]))
