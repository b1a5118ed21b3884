"""What a command returns prints as text in a terminal, and shows as tables in Jupyter."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from html import escape

from rankstack.reports import terminal

Block = str | Sequence[Mapping[str, object]]
"""A paragraph, or a table's rows."""


class Displayed(ABC):
    @abstractmethod
    def blocks(self) -> Sequence[Block]: ...

    def __str__(self) -> str:
        return "\n\n".join(block if isinstance(block, str) else terminal.table(block) for block in self.blocks())

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        # The classes keep MathJax from typesetting the $ signs in users' text.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_as_html, self.blocks()))}</div>'


def _as_html(block: Block) -> str:
    if isinstance(block, str):
        return f'<p style="white-space: pre-wrap">{escape(block)}</p>'

    def row(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    header, *rows = terminal.cells(block)
    return (
        f"<table><thead>{row('th', header)}</thead><tbody>{''.join(row('td', each) for each in rows)}</tbody></table>"
    )
