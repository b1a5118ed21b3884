"""Has a language model write labelled queries, and keeps those that pass its checks."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Annotated, Self

import pandas as pd
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from rankstack.backbones.engines.base import Reply
from rankstack.backbones.generator import Generator, GeneratorConfig
from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError, unknown
from rankstack.core.files import write_json
from rankstack.core.progress import say
from rankstack.core.shard import Shard
from rankstack.core.templates import Draft, Piece, Template, plain_text
from rankstack.stages.base import (
    REPORT,
    ROWS,
    TRAIN,
    Job,
    RowsStage,
    StageConfig,
    Templates,
)
from rankstack.stages.common.generation_requests import GenerationRequest, RequestsConfig, generation_requests

FIELD_TOKENS = 256


class Judge(GeneratorConfig):
    instruction: str = "Check that the query is sound, and that the item is really its answer."


class SynthesizeConfig(GeneratorConfig, RequestsConfig, StageConfig):
    max_new_tokens: PositiveInt = 768
    temperature: NonNegativeFloat | None = 0.8
    instruction: str
    """Opens the prompt. The task supplies one."""
    item: str
    """The template of an item. The task supplies one."""
    fields: Annotated[dict[str, str], Field(min_length=1)]
    """The query fields to write, each with a few words on what it holds."""
    distinct: list[str] = Field(default_factory=list)
    """Drop a row if two of these fields are equal."""
    judge: Judge | None = None
    """A model that reads each row, and may drop it."""

    @model_validator(mode="after")
    def _compares_written_fields(self) -> Self:
        if unwritten := set(self.distinct) - self.fields.keys():
            raise ValueError(f"distinct names {min(unwritten)}, which isn't among the fields.")
        return self


class Synthesize(RowsStage[SynthesizeConfig]):
    """Each fold has its own rows, since even which items count as unseen depends on labels.

    Folds mostly ask for the same rows, and the generator pays for each only once.
    """

    Config = SynthesizeConfig

    @property
    def training_sets(self) -> list[str]:
        return [TRAIN]

    @property
    def fit_inputs(self) -> list[str]:
        return list(filter(None, [self.config.confusions]))

    def fit_templates(self) -> Templates:
        return [(Template(self.config.item, "item"), ("item",))]

    def check(self, data: RankingSet, folds: pd.Series) -> None:
        if not data.shared:
            raise UserError("synthesize writes queries for a catalogue that all queries share, and this task has none.")
        if unknown_names := self.config.fields.keys() - data.fields("query"):
            raise unknown("query field", min(unknown_names), data.fields("query"))

    def check_environment(self) -> None:
        for generator in filter(None, [self.config, self.config.judge]):
            generator.check_environment()

    def fingerprint(self) -> object:
        return self.config.author(), self.config.judge and self.config.judge.author()

    def fit(self, job: Job, folder: Path) -> None:
        config, shards = self.config, list(job.shards())
        data = Shard.concat(shards).data
        items = dict(
            zip(data.items.index, Template(config.item, "item").drafts(data, items=data.items.index), strict=True)
        )
        asked = generation_requests(config, shards, job.seed, job.trial_share)
        prompts = [self._prompt(each, data, items) for each in asked]
        with closing(Generator(config, job.runtime, self.cache)) as generator:
            replies = generator.generate(prompts, job.title, [each.draw for each in asked])

        counts: Counter[str] = Counter()
        seen = {_plain(texts) for texts in data.queries[list(config.fields)].astype(str).itertuples(index=False)}
        rows = []
        for request, reply in zip(asked, replies, strict=True):
            row = self._parse(reply)
            if fault := self._fault(reply, row, plain_text(items[request.item]), seen):
                counts[fault] += 1
            else:
                seen.add(_plain(row.values()))
                rows.append((request, row))
        if config.judge and rows:
            questions = [self._question(config.judge, row, items[request.item]) for request, row in rows]
            with closing(Generator(config.judge, job.runtime, self.cache)) as judge:
                verdicts = judge.generate(questions, f"{job.title}, judging")
            passed = [_tagged(verdict.text, "verdict").casefold().startswith("yes") for verdict in verdicts]
            counts["rejected by the judge"] = passed.count(False)
            rows = [each for each, keep in zip(rows, passed, strict=True) if keep]

        dropped = ", ".join(f"{count} {fault}" for fault, count in (+counts).most_common())
        summary = f"kept {len(rows)} of {len(asked)} rows" + (dropped and f"; dropped {dropped}")
        if not rows:
            raise UserError(f"{summary}. Check per_item, raise max_new_tokens, or use a stronger model.")
        say(f"{job.title}: {summary}")
        write_json(folder / REPORT, {"asked": len(asked), "kept": len(rows), "dropped": +counts})
        table = pd.DataFrame([row for _, row in rows])
        table["item"] = data.column("item", "id", [request.item for request, _ in rows])
        table["sources"] = [" ".join(data.column("query", "id", request.examples)) for request, _ in rows]
        table.to_parquet(folder / ROWS)

    def _prompt(self, request: GenerationRequest, data: RankingSet, items: dict[int, Draft]) -> Draft:
        prompt = [Piece(f"{self.config.instruction}\nWe need more labelled queries for this task.")]
        for query, answer in zip(request.examples, request.positives, strict=True):
            row = {field: str(data.queries.at[query, field]) for field in self.config.fields}
            prompt += [Piece("\n\nAn example, whose answer is: "), *items[answer], *_written(row)]
        for other in request.confused_with:
            prompt += [Piece("\n\nNot to be confused with: "), *items[other]]
        order = (
            "Rewrite the example with new details, keeping its answer"
            if request.rewrites
            else "Write a new query whose answer is"
        )
        form = "".join(f"\n<{field}>{hint}</{field}>" for field, hint in self.config.fields.items())
        closing = f"\n\nFirst think it through, and check your working. Then end with exactly this form:{form}"
        return [*prompt, Piece(f"\n\n{order}: "), *items[request.item], Piece(closing)]

    def _question(self, judge: Judge, row: dict[str, str], item: Draft) -> Draft:
        opening = Piece(f"{self.config.instruction}\n{judge.instruction}\n\nQuery:")
        closing = Piece("\n\nThink it through, then end with <verdict>yes</verdict> or <verdict>no</verdict>.")
        return [opening, *_written(row), Piece("\n\nItem: "), *item, closing]

    def _parse(self, reply: Reply) -> dict[str, str]:
        texts = pd.Series([_tagged(reply.text, field) for field in self.config.fields], dtype=str)
        return dict(zip(self.config.fields, self.task.clean(texts), strict=True))

    def _fault(self, reply: Reply, row: dict[str, str], item: str, seen: set[str]) -> str | None:
        if not reply.complete:
            return "cut off" if reply.text else "refused"
        if not all(row.values()) or any(row[field] == hint for field, hint in self.config.fields.items()):
            return "malformed"
        if len({row[field] for field in self.config.distinct}) < len(self.config.distinct):
            return "with equal fields"
        if len(item.split()) > 3 and _plain([item]) in _plain(row.values()):
            return "quoting their answer"
        return "duplicates" if _plain(row.values()) in seen else None


def _written(row: dict[str, str]) -> Draft:
    """Tags rather than JSON, whose escapes models get wrong in LaTeX and code. Text can't close its own tag."""
    return [
        piece
        for field, text in row.items()
        for piece in (Piece(f"\n<{field}>"), Piece(text.replace("</", "< /"), FIELD_TOKENS), Piece(f"</{field}>"))
    ]


def _tagged(text: str, tag: str) -> str:
    """The last one, since the reasoning may hold drafts."""
    return str(next(reversed(re.findall(rf"<{tag}>((?:(?!<{tag}>).)*?)</{tag}>", text, re.DOTALL)), "")).strip()


def _plain(texts: Iterable[str]) -> str:
    return "|".join("".join(text.casefold().split()) for text in texts)
