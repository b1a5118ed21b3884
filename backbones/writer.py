"""`Writer`: generated text from a local model or a server, saved as it comes so that none is paid for twice."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from rankstack.backbones.api import Api, ApiConfig, Failure, Request, without_thinking
from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.decoder import Engine, Reply, Sampling, load_engine
from rankstack.backbones.journal import Journal, open_journal
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokenizer
from rankstack.core.errors import UserError
from rankstack.core.files import content_digest, digest
from rankstack.core.progress import progress, say
from rankstack.core.settings import Settings
from rankstack.core.templates import Draft, Piece, plain_text

PROMPTS_BETWEEN_SAVES = 32  # and sixteen times as many with vLLM, which gains from a long queue
NO_REPLY = Reply("", complete=False)
EASY_REQUEST = Request("Reply with the word OK.", seed=0)

Keep = Callable[[str, Reply], None]


class WriterConfig(Settings):
    drops_refused: ClassVar[bool] = True
    """Whether its stage can do without the prompts that a server refuses, and counts them."""

    backbone: BackboneConfig | None = None
    """A causal model to run here…"""
    api: ApiConfig | None = None
    """…or a server to call. Budgets in its templates count words."""
    max_new_tokens: PositiveInt = 256
    temperature: NonNegativeFloat | None = 0.0
    """`null` sends a server none, as many reasoning models require."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.backbone is None) == (self.api is None):
            raise ValueError("set either backbone or api.")
        if self.backbone and self.temperature is None:
            raise ValueError("temperature=null is for a server. A backbone needs a number.")
        return self

    def check_environment(self) -> None:
        if self.api:
            self.api.key()
        if self.backbone:
            self.backbone.check_extras()
            Tokenizer(Checkpoint(self.backbone)).chat([])  # better to fail now than after the stages before it

    def author(self) -> object:
        """Names whatever decides a stage's text, besides its prompts and sampling."""
        if self.backbone:
            return self.backbone.fingerprint(), self.backbone.quantize, self.backbone.max_tokens
        return self.api and (self.api.model, self.api.server, self.api.skip_unanswered)


class Writer:
    def __init__(self, config: WriterConfig, runtime: Runtime, cache: Path, adapter: Path | None = None) -> None:
        self.config, self.runtime, self.cache, self.adapter = config, runtime, cache, adapter
        self.sampling = Sampling(config.max_new_tokens, config.temperature or 0.0)
        model = config.api.model if config.api else config.author()
        self._author = digest(model, adapter and content_digest(adapter), config.max_new_tokens, config.temperature)

    def write(self, prompts: Sequence[Draft], title: str, draws: Sequence[object] | None = None) -> list[Reply]:
        """A reply to each prompt. Equal prompts get one reply, unless their `draws` differ."""
        api = self.config.api
        if api:
            prompts = [[Piece(plain_text(prompt))] for prompt in prompts]
        names = [digest(self._author, *each) for each in zip(prompts, draws or [0] * len(prompts), strict=True)]
        named = dict(zip(names, prompts, strict=True))
        with open_journal(self.cache) as journal:
            replies = self._saved(journal, named, title)
            wanted = {name: prompt for name, prompt in named.items() if name not in replies}
            with progress(title, len(wanted), "replies") as bar:

                def keep(name: str, reply: Reply) -> None:
                    replies[name] = replace(reply, text=reply.text.encode(errors="replace").decode())
                    journal.save(self._key(name), replies[name])
                    bar.update()

                if wanted and api:
                    self._call(api, named, wanted, keep, title)
                elif wanted:
                    self._generate(wanted, keep)
        return [replies.get(name, NO_REPLY) for name in names]

    def close(self) -> None:
        if engine := self.__dict__.pop("_engine", None):
            engine.close()

    @cached_property
    def _engine(self) -> Engine:
        assert self.config.backbone
        checkpoint = Checkpoint(self.config.backbone, self.adapter)
        return load_engine(checkpoint, Tokenizer(checkpoint), "tokens", self.runtime, trainable=False)

    def _key(self, name: str) -> str:
        """In the journal. The name itself leaves out the server, so that a prompt has one seed everywhere."""
        api = self.config.api
        return digest(name, api.server, api.reasoning_effort) if api else name

    def _saved(self, journal: Journal, names: Collection[str], title: str) -> dict[str, Reply]:
        by_key = {self._key(name): name for name in names}
        replies = {by_key[key]: reply for key, reply in journal.read(by_key).items()}
        api = self.config.api
        if not (api and api.server) or api.reasoning_effort:
            return replies
        # Earlier releases saved a reply under its bare name, with its thinking, and even if it was empty.
        older = journal.read(name for name in names if name not in replies)
        older = {name: replace(old, text=text) for name, old in older.items() if (text := without_thinking(old.text))}
        if older and journal.claim(self._author, api.server):
            say(f"{title}: {len(older):,} saved replies name no server, and from now on count as {api.base_url}'s")
            for name, reply in older.items():
                journal.save(self._key(name), reply)
            replies |= older
        return replies

    def _call(
        self, config: ApiConfig, prompts: Mapping[str, Draft], wanted: Collection[str], keep: Keep, title: str
    ) -> None:
        api = Api(config, self.config.max_new_tokens, self.config.temperature)
        requests = {name: Request(plain_text(prompt), _seed(name)) for name, prompt in prompts.items()}
        if not (failures := api.write({name: requests[name] for name in wanted}, keep)):
            return
        summary = (
            f"{config.base_url} left {len(failures):,} of {len(prompts):,} prompts unanswered: {_causes(failures)}."
        )
        advice = "Replies so far are saved; run again to go on"
        only_refusals = all(failure.refused for failure in failures.values())
        if not (config.skip_unanswered or (self.config.drops_refused and only_refusals)):
            raise UserError(f"{summary} {advice}, or do without these with api.skip_unanswered=true.")
        # Spent credit can have the same status as a prompt that is too long. Only a control tells them apart.
        control = next((request for name, request in requests.items() if name not in failures), EASY_REQUEST)
        if not api.answers(control):
            raise UserError(f"{summary} It now fails other prompts too. {advice}.")
        say(f"{title}: {summary} Going on without them")

    def _generate(self, wanted: Mapping[str, Draft], keep: Keep) -> None:
        assert self.config.backbone
        names, step = list(wanted), PROMPTS_BETWEEN_SAVES * (16 if self.config.backbone.engine == "vllm" else 1)
        for start in range(0, len(names), step):
            batch = names[start : start + step]
            prompts = self._engine.tokenizer.chat([wanted[name] for name in batch], reserve=self.sampling.max_tokens)
            replies = self._engine.generate(prompts, replace(self.sampling, seed=_seed(batch[0])))
            for name, reply in zip(batch, replies, strict=True):
                keep(name, reply)


def _causes(failures: Mapping[str, Failure]) -> str:
    counts = Counter(failure.cause for failure in failures.values())
    details = {failure.cause: f" ({failure.detail})" for failure in failures.values() if failure.detail}
    return ", ".join(f"{count:,} {cause}{details.get(cause, '')}" for cause, count in counts.most_common())


def _seed(name: str) -> int:
    return int(name[:7], 16)
