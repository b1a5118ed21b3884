"""Puts texts into a model's chat template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jinja2 import TemplateError

from rankstack.core.errors import UserError

PROBE = "probe{}text"
OPEN_THOUGHT = re.compile(r"<([\w:]*think\w*|thought|reasoning)>\s*\Z")


@dataclass(frozen=True)
class Chat:
    """A way to write a row of texts as a conversation, one text a role."""

    tokenizer: Any
    roles: tuple[str, ...]
    system: str = ""
    structured: bool = False  # whether a message's content is a list of typed parts
    options: dict[str, Any] = field(default_factory=dict)  # for the template
    closing: str = ""  # after what the template writes

    def render(self, rows: Sequence[Sequence[str]]) -> list[str]:
        conversations = list(map(self._messages, rows))
        rendered = self.tokenizer.apply_chat_template(conversations, tokenize=False, **self.options)
        return [text + self.closing for text in rendered]

    def shows_every_role(self) -> bool:
        """Templates drop the roles that they don't know, or raise."""
        probes = [PROBE.format(number) for number in range(len(self.roles))]
        try:
            (text,) = self.render([probes])
        except (TemplateError, TypeError, ValueError):
            return False
        return all(probe in text for probe in probes)

    def _messages(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        turns = [("system", self.system)] if self.system else []
        turns += zip(self.roles, texts, strict=True)
        return [
            {"role": role, "content": [{"type": "text", "text": text}] if self.structured else text}
            for role, text in turns
        ]


def find_chat(
    tokenizer: Any, roles: tuple[str, ...], system: str = "", message_format: str = "auto", **options: Any
) -> Chat | None:
    """The conversation with these roles, or None if the tokenizer's template can't carry them."""
    choices = {"flat": [False], "structured": [True]}.get(message_format, [False, True])
    chats = (Chat(tokenizer, roles, system, structured, options) for structured in choices)
    return next(filter(Chat.shows_every_role, chats), None) if tokenizer.chat_template else None


def instruction_chat(tokenizer: Any) -> Chat:
    """A user's message, up to where the very next token is the answer."""
    chat = find_chat(tokenizer, ("user",), add_generation_prompt=True, enable_thinking=False)
    if chat is None:
        raise UserError(
            f"the chat template of '{tokenizer.name_or_path}' drops a user's message, so it takes no prompt. "
            "If it is a trained reranker, use it in a pairwise stage with readout=auto."
        )
    (prompt,) = chat.render([["question"]])
    if thought := OPEN_THOUGHT.search(prompt):
        return replace(chat, closing=f"\n</{thought[1]}>\n\n")
    # Some templates leave it to the model to open the part of its turn that holds the answer.
    answered = replace(chat, roles=("user", "assistant"), options={"enable_thinking": False})
    if answered.shows_every_role():
        before_answer = answered.render([["question", PROBE]])[0].partition(PROBE)[0]
        if before_answer.startswith(prompt) and before_answer.removeprefix(prompt).strip():
            return replace(chat, closing=before_answer.removeprefix(prompt))
    return chat
