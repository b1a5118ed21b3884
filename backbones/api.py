"""Text from any OpenAI-compatible server, through the official client."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from rankstack.backbones.decoder import Reply, Sampling
from rankstack.core.errors import UserError
from rankstack.core.settings import Affects, Settings

KEY_VARIABLE = "OPENAI_API_KEY"
LOOPBACK = ("localhost", "127.0.0.1", "::1")


class ApiConfig(Settings):
    model: str
    base_url: Annotated[str | None, Affects.NOTHING] = None
    """Such as `https://api.openai.com/v1`. A saved run never supplies it: whoever predicts has to."""
    key_variable: Annotated[str, Affects.NOTHING] = KEY_VARIABLE
    """The name of the environment variable that holds the key. The key itself is never a setting."""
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

    def key(self) -> str:
        if not self.base_url:
            raise UserError("say which server to call, with api.base_url.")
        key = os.environ.get(self.key_variable, "").strip()
        if not key and urlsplit(self.base_url).hostname not in LOOPBACK:
            raise UserError(f"put the server's API key in the environment variable {self.key_variable}.")
        return key or "no-key"


class Api:
    def __init__(self, config: ApiConfig) -> None:
        import openai

        self.config = config
        self.client = openai.OpenAI(
            api_key=config.key(), base_url=config.base_url, max_retries=config.retries, timeout=config.timeout
        )

    def write(
        self, prompts: Mapping[str, tuple[str, int]], sampling: Sampling, keep: Callable[[str, Reply], None]
    ) -> str | None:
        """Ask for each named prompt with its seed, and `keep` each reply as it comes.

        A prompt that the server rejects, as too long or against its policy, gets no reply, and one such
        rejection is returned. Any other lasting failure stops the job, so that a result with holes is never cached.
        """
        import openai

        def ask(name: str) -> openai.BadRequestError | None:
            prompt, seed = prompts[name]
            try:
                keep(name, self._reply(prompt, replace(sampling, seed=seed)))
            except openai.BadRequestError as rejection:
                return rejection
            return None

        threads = ThreadPoolExecutor(self.config.concurrency)
        try:
            rejections = [each.result() for each in as_completed([threads.submit(ask, name) for name in prompts])]
            return next((self._describe(each) for each in rejections if each), None)
        except openai.OpenAIError as error:
            raise UserError(f"{self._describe(error)} Replies so far are saved; run again to go on.") from None
        finally:
            threads.shutdown(cancel_futures=True)  # requests under way are paid for, so they finish and are kept

    def _reply(self, prompt: str, sampling: Sampling) -> Reply:
        import openai

        # The client retries rate limits, server errors and broken connections, but not a malformed body.
        for _ in range(self.config.retries + 1):
            try:
                response: Any = self.client.chat.completions.create(
                    model=self.config.model,
                    messages=[{"role": "user", "content": prompt}],
                    max_completion_tokens=sampling.max_tokens,
                    temperature=sampling.temperature,
                    seed=sampling.seed,
                )
                choice = response.choices[0]
                return Reply((choice.message.content or "").strip(), complete=choice.finish_reason == "stop")
            except (ValueError, AttributeError, IndexError, TypeError):
                continue
        raise openai.OpenAIError("its replies are not chat completions")

    def _describe(self, error: Exception) -> str:
        # Servers quote a wrong key back.
        said = str(error).replace(self.client.api_key, "[key]")[:300]
        return f"{self.config.base_url} failed: {said.rstrip('.')}."
