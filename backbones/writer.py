"""`Writer`: generated text from a local model or a server, saved as it comes so that none is paid for twice."""

import sqlite3
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from rankstack.backbones.api import Api, ApiConfig
from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.decoder import Engine, Reply, Sampling, load_engine
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokenizer
from rankstack.core.errors import UserError
from rankstack.core.files import content_digest, digest
from rankstack.core.progress import progress
from rankstack.core.settings import Settings
from rankstack.core.templates import Draft, Piece, plain_text

JOURNAL = "replies.sqlite"
PROMPTS_BETWEEN_SAVES = 32  # and sixteen times as many with vLLM, which gains from a long queue
NO_REPLY = Reply("", complete=False)

Keep = Callable[[str, Reply], None]


class WriterConfig(Settings):
    backbone: BackboneConfig | None = None
    """A causal model to run here…"""
    api: ApiConfig | None = None
    """…or a server to call. Budgets in its templates count words."""
    max_new_tokens: PositiveInt = 256
    temperature: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.backbone is None) == (self.api is None):
            raise ValueError("set either backbone or api.")
        return self

    def check_environment(self) -> None:
        if self.api:
            self.api.key()
        if self.backbone:
            self.backbone.check_extras()
            Tokenizer(Checkpoint(self.backbone))  # better to fail now than after the stages before it

    def author(self) -> object:
        if self.backbone:
            return self.backbone.fingerprint(), self.backbone.quantize, self.backbone.max_tokens
        return self.api and self.api.model


class Writer:
    def __init__(self, config: WriterConfig, runtime: Runtime, cache: Path, adapter: Path | None = None) -> None:
        self.config, self.runtime, self.adapter = config, runtime, adapter
        self.journal = cache / JOURNAL
        self.sampling = Sampling(config.max_new_tokens, config.temperature)
        self._author = digest(
            config.author(), adapter and content_digest(adapter), config.max_new_tokens, config.temperature
        )

    def write(self, prompts: Sequence[Draft], title: str, draws: Sequence[object] | None = None) -> list[Reply]:
        """A reply to each prompt. Equal prompts get one reply, unless their `draws` differ."""
        if self.config.api:
            prompts = [[Piece(plain_text(prompt))] for prompt in prompts]
        names = [digest(self._author, *each) for each in zip(prompts, draws or [0] * len(prompts), strict=True)]
        self.journal.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.journal, timeout=60, isolation_level=None, check_same_thread=False)) as saved:
            saved.execute("CREATE TABLE IF NOT EXISTS replies (name TEXT PRIMARY KEY, text TEXT, complete INTEGER)")
            rows = (saved.execute("SELECT * FROM replies WHERE name = ?", [name]).fetchone() for name in names)
            replies = {name: Reply(text, bool(complete)) for name, text, complete in filter(None, rows)}
            wanted = {name: prompt for name, prompt in zip(names, prompts, strict=True) if name not in replies}
            lock = threading.Lock()

            with progress(title, len(wanted), "replies") as bar:

                def keep(name: str, reply: Reply) -> None:
                    text = reply.text.encode(errors="replace").decode()
                    with lock:
                        saved.execute("INSERT OR REPLACE INTO replies VALUES (?, ?, ?)", [name, text, reply.complete])
                        replies[name] = replace(reply, text=text)
                        bar.update()

                if wanted and self.config.api:
                    texts = {name: (plain_text(prompt), _seed(name)) for name, prompt in wanted.items()}
                    rejection = Api(self.config.api).write(texts, self.sampling, keep)
                    if rejection and not replies:
                        raise UserError(rejection)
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

    def _generate(self, wanted: Mapping[str, Draft], keep: Keep) -> None:
        assert self.config.backbone
        names, step = list(wanted), PROMPTS_BETWEEN_SAVES * (16 if self.config.backbone.engine == "vllm" else 1)
        for start in range(0, len(names), step):
            batch = names[start : start + step]
            prompts = self._engine.tokenizer.chat([wanted[name] for name in batch], reserve=self.sampling.max_tokens)
            replies = self._engine.generate(prompts, replace(self.sampling, seed=_seed(batch[0])))
            for name, reply in zip(batch, replies, strict=True):
                keep(name, reply)


def _seed(name: str) -> int:
    return int(name[:7], 16)
