"""Eedi, Mining Misconceptions in Mathematics: which misconception explains a wrong answer?"""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Literal

import pandas as pd

from rankstack.core.data import RankingSet, Side
from rankstack.core.errors import UserError
from rankstack.core.metrics import average_precision
from rankstack.core.scores import Scores
from rankstack.core.settings import Settings
from rankstack.core.tables import Table, as_ids, has_column, read_table, table_of
from rankstack.core.task import Task
from rankstack.tasks.eedi.latex import trim_latex
from rankstack.tasks.finding import competition_table
from rankstack.tasks.judging import judge

DEPTH = 25
ANSWER, MISCONCEPTION = "QuestionId_Answer", "MisconceptionId"  # a submission's columns
LETTERS = list("ABCD")
TEXT_COLUMNS = {"subject": "SubjectName", "construct": "ConstructName", "question": "QuestionText"}
GROUP_COLUMNS = {"subject": "SubjectId", "construct": "ConstructId", "question": "QuestionId"}
QUESTION_COLUMNS = ["QuestionId", "CorrectAnswer", *TEXT_COLUMNS.values(), *(f"Answer{x}Text" for x in LETTERS)]


class EediConfig(Settings):
    group_by: Literal["subject", "construct", "question"] = "subject"
    """What stays within one fold. Folds by subject come nearest to the test's share of unseen labels."""
    trim_latex: bool = True
    """Drop LaTeX's delimiters and layout commands, which cost tokens and carry no mathematics."""


class Eedi(Task[EediConfig]):
    """Query fields: subject, construct, question, options, correct, answer. Item field: misconception."""

    Config = EediConfig
    metric = f"MAP@{DEPTH}"
    sample = Path(__file__).parent / "sample"
    competition = "eedi-mining-misconceptions-in-mathematics"
    hidden_queries = 3000
    text_fields: ClassVar[dict[Side, str]] = {"item": "misconception"}
    wording: ClassVar[dict[str, str]] = {
        "query": "{subject:24}. {construct:48}.\n{question:160}\nCorrect: {correct:40}\nWrong: {answer:40}",
        "item": "{misconception:64}",
        "instruction": "A pupil chose a wrong answer in a maths quiz. Find the misconception behind it.",
    }

    def read_train(self, path: Path) -> RankingSet:
        group, label_columns = GROUP_COLUMNS[self.config.group_by], [f"Misconception{x}Id" for x in LETTERS]
        table = read_table(competition_table(path, "train"), [*QUESTION_COLUMNS, group, *label_columns])
        items, queries = _read_catalogue(path), self._wrong_answers(table)
        labels = []
        for letter, column in zip(LETTERS, label_columns, strict=True):
            item = table.ids(column, optional=True, among=dict(zip(items["id"], items["id"], strict=True)))
            known = item.isin(items["id"])
            table.refuse((item != "") & ~known, column, "is not in misconception_mapping.csv. Correct or clear it.")
            query = table.ids("QuestionId", unique=True) + f"_{letter}"
            table.refuse(known & ~query.isin(queries["id"]), column, "labels the correct answer. Clear it.")
            labels.append(pd.DataFrame({"query": query, "item": item})[known])
        queries["group"] = table.ids(group).reindex(queries.index)
        return RankingSet.build(queries, items, pd.concat(labels))

    def read_test(self, path: Path) -> RankingSet:
        queries = self._wrong_answers(read_table(competition_table(path, "test"), QUESTION_COLUMNS))
        return RankingSet.build(queries, _read_catalogue(path))

    def measure(self, data: RankingSet, scores: Scores) -> pd.DataFrame:
        return pd.DataFrame({"value": average_precision(data, scores, DEPTH), "weight": 1.0})

    def decode(self, data: RankingSet, scores: Scores) -> pd.DataFrame:
        top = scores.top(DEPTH)
        items = data.column("item", "id", top.pairs["item"])
        ids = data.column("query", "id", top.segments.keys)
        return pd.DataFrame(
            {ANSWER: ids, MISCONCEPTION: [" ".join(items[rows]) for rows in top.segments.slices()]},
            index=[name.zfill(24) for name in ids],  # so that 9_A sorts before 10_A
        )

    def slices(self, data: RankingSet) -> pd.DataFrame:
        return data.queries[["subject"]]

    def from_tables(self, queries: pd.DataFrame, items: pd.DataFrame) -> RankingSet:
        """Also takes rows as in test.csv, each of which gives three queries."""
        if "QuestionText" not in queries:
            return super().from_tables(queries, items)
        answers = self._wrong_answers(table_of(queries, Path("the queries"), QUESTION_COLUMNS)).sort_index(
            kind="stable"
        )
        items = items.assign(id=as_ids(items.get("id", items.index)))
        return RankingSet.build(answers.assign(row=range(len(answers))), items)

    @classmethod
    def recognises(cls, labels: Path) -> bool:
        return has_column(labels, ANSWER)

    def read_submission(self, path: Path) -> pd.DataFrame:
        table = read_table(path, [ANSWER, MISCONCEPTION])
        lists = table.ids(MISCONCEPTION, optional=True)
        repeats = lists.map(lambda ids: len(set(ids.split())) < len(ids.split()))
        table.refuse(repeats, MISCONCEPTION, "lists an id twice.")
        return pd.DataFrame({ANSWER: table.ids(ANSWER, unique=True), MISCONCEPTION: lists})

    def evaluate(self, submission: pd.DataFrame, labels: Path, names: Sequence[str]) -> pd.DataFrame:
        """The labels are a submission with the right ids. A row with none is unlabelled."""
        ranking, truth = _pairs(submission), _pairs(self.read_submission(labels))
        if len(lacking := truth["query"][~truth["query"].isin(submission[ANSWER])].unique()):
            raise UserError(f"it lacks {len(lacking):,} of the labelled answers, such as {lacking[0]!r}.")
        judged = judge(ranking, truth[["query", "item"]].assign(relevance=1), names or [self.metric])
        return judged.assign(group=[name.rpartition("_")[0] for name in judged.index])

    def clean(self, text: pd.Series) -> pd.Series:
        return pd.Series(map(trim_latex if self.config.trim_latex else str.strip, text), text.index, str)

    def _wrong_answers(self, table: Table) -> pd.DataFrame:
        """One query for each wrong answer, indexed by its question's row."""
        question_ids = table.ids("QuestionId", unique=True)
        key = table.rows["CorrectAnswer"].str.strip().str.upper()
        table.refuse(~key.isin(LETTERS), "CorrectAnswer", "is not A, B, C or D.")
        answers = {letter: self.clean(table.rows[f"Answer{letter}Text"]) for letter in LETTERS}
        questions = pd.DataFrame({field: self.clean(table.rows[name]) for field, name in TEXT_COLUMNS.items()})
        questions["options"] = [" | ".join(texts) for texts in zip(*answers.values(), strict=True)]
        questions["correct"] = [answers[letter][row] for row, letter in key.items()]
        questions["siblings"] = question_ids
        return pd.concat(
            questions.assign(id=question_ids + f"_{letter}", answer=answer)[key != letter]
            for letter, answer in answers.items()
        )


def _pairs(submission: pd.DataFrame) -> pd.DataFrame:
    lists = [ids.split() for ids in submission[MISCONCEPTION]]
    rows = zip(submission[ANSWER], lists, strict=True)
    pairs = [(query, item, rank) for query, items in rows for rank, item in enumerate(items, 1)]
    return pd.DataFrame(pairs, columns=["query", "item", "rank"])


def _read_catalogue(path: Path) -> pd.DataFrame:
    table = read_table(competition_table(path, "misconception_mapping"), ["MisconceptionId", "MisconceptionName"])
    ids = table.ids("MisconceptionId", unique=True)
    table.refuse(ids.str.contains(r"\s"), "MisconceptionId", "holds a space, which a submission can't.")
    return pd.DataFrame({"id": ids, "misconception": table.rows["MisconceptionName"].str.strip()})
