"""Text from any OpenAI-compatible server, through the official client."""

import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from rankstack.backbones.engines.base import Engine, Failure, Keep, Reply, Request, Sampling
from rankstack.core.errors import UserError
from rankstack.core.settings import Affects, Settings
from rankstack.core.templates import plain_text

KEY_VARIABLE = "OPENAI_API_KEY"
LOOPBACK = ("localhost", "127.0.0.1", "::1")
REJECTIONS = (400, 403, 413, 422)  # statuses that may concern one prompt alone
# The block may be cut off, or have been opened by the server's chat template.
THINKING = re.compile(r"\s*<think>.*?(</think>|\Z)|((?!<think>).)*?</think>", re.DOTALL)


class ApiConfig(Settings):
    model: str
    base_url: Annotated[str | None, Affects.NOTHING] = None
    """Such as `https://api.openai.com/v1`. A saved run never supplies it: whoever predicts has to."""
    key_variable: Annotated[str, Affects.NOTHING] = KEY_VARIABLE
    """The name of the environment variable that holds the key. The key itself is never a setting."""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    """For a reasoning model; the server's own default if not set. ReasonModel counts against `max_new_tokens`."""
    skip_unanswered: Annotated[bool, Affects.OUTPUT] = False
    """Go on with no text for prompts that the server refuses or leaves empty, as long as it answers others."""
    concurrency: Annotated[PositiveInt, Field(le=256), Affects.NOTHING] = 8
    retries: Annotated[NonNegativeInt, Affects.NOTHING] = 6
    timeout: Annotated[PositiveFloat, Affects.NOTHING] = 300
    """Seconds."""

    @field_validator("base_url")
    @classmethod
    def _holds_no_secret(cls, url: str | None) -> str | None:
        parts = urlsplit(url or "http://unset")
        if parts.scheme not in ("http", "https") or parts.username or parts.password or parts.query:
            raise ValueError("expected a plain http(s) address. Put any key in the variable named by key_variable.")
        return url

    @field_validator("key_variable")
    @classmethod
    def _is_a_name(cls, name: str) -> str:
        if not (name.isidentifier() and name.isupper()):
            raise ValueError("expected the name of an environment variable in capitals, not the key itself.")
        return name

    @property
    def server(self) -> str:
        """One name for the spellings of an address."""
        parts = urlsplit(self.base_url or "")
        return parts.netloc.lower() + parts.path.rstrip("/")

    def key(self) -> str:
        if not self.base_url:
            raise UserError("say which server to call, with api.base_url.")
        key = os.environ.get(self.key_variable, "").strip()
        if not key and urlsplit(self.base_url).hostname not in LOOPBACK:
            raise UserError(f"put the server's API key in the environment variable {self.key_variable}.")
        return key or "no-key"


class OpenAIEngine(Engine):
    def __init__(self, config: ApiConfig) -> None:
        import openai

        super().__init__()
        self.config = config
        self.client = openai.OpenAI(
            api_key=config.key(), base_url=config.base_url, max_retries=config.retries, timeout=config.timeout
        )

    def answer(self, requests: Mapping[str, Request], sampling: Sampling, keep: Keep) -> dict[str, Failure]:
        """A lasting fault of the server stops it."""
        import openai

        answered, failures = [], {}

        def ask(name: str) -> None:
            if isinstance(outcome := self._ask(requests[name], sampling), Failure):
                failures[name] = outcome
            else:
                keep(name, outcome)
                answered.append(name)

        threads = ThreadPoolExecutor(self.config.concurrency)
        try:
            try:
                for done in as_completed([threads.submit(ask, name) for name in requests]):
                    done.result()
            finally:
                threads.shutdown(cancel_futures=True)  # requests under way are paid for, so they finish and are kept
        except openai.OpenAIError as error:
            raise UserError(
                f"{self.config.base_url} failed with {len(requests) - len(answered):,} of {len(requests):,} prompts "
                f"unanswered: {self._quote(error)}. Replies so far are saved; run again to go on."
            ) from None
        return failures

    def _ask(self, request: Request, sampling: Sampling) -> Reply | Failure:
        import openai

        given = {
            "max_completion_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "reasoning_effort": self.config.reasoning_effort,
        }
        # The client would send None as null, which some servers reject.
        options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        # The client retries rate limits, server errors and broken connections, but not a malformed body.
        for _ in range(self.config.retries + 1):
            try:
                response = self.client.chat.completions.create(
                    model=self.config.model,
                    messages=[{"role": "user", "content": plain_text(request.prompt)}],
                    seed=request.seed,
                    **options,
                )
                return self._read(response.choices[0])
            except openai.APIStatusError as error:
                if error.status_code not in REJECTIONS:
                    raise
                return Failure("rejected", refused=True, detail=self._quote(error))
            except (ValueError, AttributeError, IndexError, TypeError):
                continue
        raise openai.OpenAIError("its replies are not chat completions")

    def _read(self, choice: Any) -> Reply | Failure:
        if choice.finish_reason == "content_filter":
            return Failure("stopped by its content filter", refused=True)
        if choice.message.refusal:
            return Failure("refused by the model", refused=True, detail=self._quote(choice.message.refusal))
        if choice.finish_reason in ("error", "abort"):  # from OpenRouter and vLLM
            return Failure("broken off by the server")
        if text := without_thinking(choice.message.content or ""):
            return Reply(text, complete=choice.finish_reason == "stop")
        if choice.finish_reason == "length":
            return Failure("spent on reasoning", detail="raise max_new_tokens, or lower api.reasoning_effort")
        return Failure("empty")

    def _quote(self, said: object) -> str:
        # Servers quote a wrong key back.
        return str(said).replace(self.client.api_key, "[key]")[:300].rstrip(".")


def without_thinking(text: str) -> str:
    thinking = THINKING.match(text)
    return text[thinking.end() if thinking else 0 :].strip()
