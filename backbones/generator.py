"""`Generator`: generated text from a local model or a server, saved as it comes so that none is paid for twice."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.engines import check_engine, load_engine
from rankstack.backbones.engines.base import Engine, Failure, Reply, Request, Sampling
from rankstack.backbones.engines.openai import ApiConfig, OpenAIEngine, without_thinking
from rankstack.backbones.reply_cache import ReplyCache, open_reply_cache
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokenizer
from rankstack.core.errors import UserError
from rankstack.core.files import content_digest, digest
from rankstack.core.progress import progress, say
from rankstack.core.settings import Settings
from rankstack.core.templates import Draft, Piece, plain_text

NO_REPLY = Reply("", complete=False)
EASY_REQUEST = Request([Piece("Reply with the word OK.")], seed=0)


class GeneratorConfig(Settings):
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
            check_engine(Checkpoint(self.backbone), "token_logits")
            Tokenizer(Checkpoint(self.backbone)).chat([])  # better to fail now than after the stages before it

    def author(self) -> object:
        """Names whatever decides a stage's text, besides its prompts and sampling."""
        if backbone := self.backbone:
            cut = () if backbone.layers is None else (backbone.layers,)
            return backbone.fingerprint(), backbone.quantize, backbone.max_tokens, *cut
        return self.api and (self.api.model, self.api.server, self.api.skip_unanswered)


class Generator:
    def __init__(self, config: GeneratorConfig, runtime: Runtime, cache: Path, adapter: Path | None = None) -> None:
        self.config, self.runtime, self.cache, self.adapter = config, runtime, cache, adapter
        self.sampling = Sampling(config.max_new_tokens, config.temperature)
        model = config.api.model if config.api else config.author()
        self._author = digest(model, adapter and content_digest(adapter), config.max_new_tokens, config.temperature)

    def generate(self, prompts: Sequence[Draft], title: str, draws: Sequence[object] | None = None) -> list[Reply]:
        """A reply to each prompt. Equal prompts get one reply, unless their `draws` differ."""
        if self.config.api:
            prompts = [[Piece(plain_text(prompt))] for prompt in prompts]
        names = [digest(self._author, *each) for each in zip(prompts, draws or [0] * len(prompts), strict=True)]
        requests = {name: Request(prompt, seed=int(name[:7], 16)) for name, prompt in zip(names, prompts, strict=True)}
        with open_reply_cache(self.cache) as reply_cache:
            replies = self._saved(reply_cache, requests, title)
            wanted = {name: request for name, request in requests.items() if name not in replies}
            with progress(title, len(wanted), "replies") as bar:

                def keep(name: str, reply: Reply) -> None:
                    replies[name] = replace(reply, text=reply.text.encode(errors="replace").decode())
                    reply_cache.save(self._key(name), replies[name])
                    bar.update()

                if wanted and (failures := self._engine.answer(wanted, self.sampling, keep)):
                    self._check_failures(failures, requests, title)
        return [replies.get(name, NO_REPLY) for name in names]

    def close(self) -> None:
        if engine := self.__dict__.pop("_engine", None):
            engine.close()

    @cached_property
    def _engine(self) -> Engine:
        if self.config.api:
            return OpenAIEngine(self.config.api)
        assert self.config.backbone
        checkpoint = Checkpoint(self.config.backbone, self.adapter)
        engine: Engine = load_engine(checkpoint, Tokenizer(checkpoint), "token_logits", self.runtime, trainable=False)
        return engine

    def _key(self, name: str) -> str:
        """In the reply cache. The name itself leaves out the server, so that a prompt has one seed everywhere."""
        api = self.config.api
        return digest(name, api.server, api.reasoning_effort) if api else name

    def _saved(self, reply_cache: ReplyCache, names: Collection[str], title: str) -> dict[str, Reply]:
        by_key = {self._key(name): name for name in names}
        replies = {by_key[key]: reply for key, reply in reply_cache.read(by_key).items()}
        api = self.config.api
        if not (api and api.server) or api.reasoning_effort:
            return replies
        # Earlier releases saved a reply under its bare name, with its thinking, and even if it was empty.
        older = reply_cache.read(name for name in names if name not in replies)
        older = {name: replace(old, text=text) for name, old in older.items() if (text := without_thinking(old.text))}
        if older and reply_cache.claim(self._author, api.server):
            say(f"{title}: {len(older):,} saved replies name no server, and from now on count as {api.base_url}'s")
            for name, reply in older.items():
                reply_cache.save(self._key(name), reply)
            replies |= older
        return replies

    def _check_failures(self, failures: Mapping[str, Failure], requests: Mapping[str, Request], title: str) -> None:
        """Stop, unless the stage can do without these prompts and the server still answers others."""
        config = self.config.api
        assert config, "a local model answers every prompt"
        summary = (
            f"{config.base_url} left {len(failures):,} of {len(requests):,} prompts unanswered: {_causes(failures)}."
        )
        advice = "Replies so far are saved; run again to go on"
        only_refusals = all(failure.refused for failure in failures.values())
        if not (config.skip_unanswered or (self.config.drops_refused and only_refusals)):
            raise UserError(f"{summary} {advice}, or do without these with api.skip_unanswered=true.")
        # Spent credit can have the same status as a prompt that is too long. Only a control tells them apart.
        control = next((request for name, request in requests.items() if name not in failures), EASY_REQUEST)
        if self._engine.answer({"control": control}, self.sampling, lambda *_: None):
            raise UserError(f"{summary} It now fails other prompts too. {advice}.")
        say(f"{title}: {summary} Going on without them")


def _causes(failures: Mapping[str, Failure]) -> str:
    counts = Counter(failure.cause for failure in failures.values())
    details = {failure.cause: f" ({failure.detail})" for failure in failures.values() if failure.detail}
    return ", ".join(f"{count:,} {cause}{details.get(cause, '')}" for cause, count in counts.most_common())
