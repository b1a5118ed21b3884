"""Rewrites the LaTeX of maths questions as the shortest plain text that says the same."""

import re

SYMBOLS = {
    "times": "\N{MULTIPLICATION SIGN}",
    "div": "÷",
    "circ": "°",
    "degree": "°",
    "pi": "π",
    "pm": "±",
    "le": "≤",
    "leq": "≤",
    "ge": "≥",
    "geq": "≥",
    "neq": "≠",
    "equiv": "≡",
    "approx": "≈",
    "ldots": "...",
    "cdot": "·",
}
LAYOUT = re.compile(
    r"\\\\|\\(?:begin|end)\{\w+\*?\}(?:\{[|lcr ]+\})?|\\color\{\w+\}|\\[()\[\],;:! ]|~"
    r"|\\(?:left|right|hline|quad|qquad|space|displaystyle|large|Large|huge)(?![a-zA-Z])"
)
STYLED = re.compile(r"\\(?:text(?:bf|it)?|math(?:rm|bf|it)|boldsymbol|operatorname)\s*\{([^{}]*)\}")
FRACTION = re.compile(r"(\d ?)?\\[dt]?frac\s*\{([^{}]*)\}\s*\{([^{}]*)\}")
SCRIPT = re.compile(r"([\^_]|\\sqrt(?:\[\w+\])?)\{([^{}]*)\}")
IMAGE = re.compile(r"!\[([^\]]*)\]\(\)")
COMMAND = re.compile(r"\\([a-zA-Z]+|[%$£])")
ATOM = re.compile(r"\d+(?:\.\d+)?|\w|\\[a-zA-Z]+")
MAX_NESTING = 4


def trim_latex(text: str) -> str:
    text = IMAGE.sub(r"\1", LAYOUT.sub(" ", text))
    for _ in range(MAX_NESTING):  # each pass resolves the innermost braces
        text = STYLED.sub(r"\1", text)
        text = SCRIPT.sub(lambda script: script[1] + _grouped(script[2]), text)
        text = FRACTION.sub(_fraction, text)
    text = COMMAND.sub(_symbol, text)
    return " ".join(text.replace("^°", "°").split())


def _grouped(term: str) -> str:
    return term.strip() if ATOM.fullmatch(term.strip()) else f"({term.strip()})"


def _fraction(match: re.Match[str]) -> str:
    whole = f"{match[1].strip()} " if match[1] else ""  # the space keeps 1½ from reading as 11/2
    return f"{whole}{_grouped(match[2])}/{_grouped(match[3])}"


def _symbol(match: re.Match[str]) -> str:
    return SYMBOLS.get(match[1], f" {match[1]}" if match[1].isalpha() else match[1])
