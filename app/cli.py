"""The command line. Each command is a thin call into the Python API."""

import errno
import sys
from pathlib import Path
from typing import Annotated

import typer

import rankstack
from rankstack.core.errors import UserError

app = typer.Typer(
    help="Train and run ranking cascades from a YAML file. Start with: rankstack run eedi/demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Recipe = Annotated[str, typer.Argument(help="A bundled recipe, such as eedi/cpu, or a YAML file.")]
SavedRun = Annotated[Path, typer.Argument(help="The output folder of a run.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as data=DIR.")]


@app.command()
def run(recipe: Recipe, overrides: Overrides = None) -> None:
    """Train a recipe, validate each stage, and write a submission."""
    print(rankstack.run(recipe, *overrides or ()))


@app.command()
def predict(
    run: SavedRun,
    overrides: Overrides = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The file to write.")] = None,
) -> None:
    """Write a submission for new data with a saved run."""
    print(rankstack.predict(run, *overrides or (), output=output))


@app.command()
def plan(recipe: Recipe, overrides: Overrides = None) -> None:
    """Check a recipe and show what a run would do. Loads no weights."""
    print(rankstack.plan(recipe, *overrides or ()))


def main() -> None:
    try:
        app()
    except UserError as error:
        _fail(str(error))
    except OSError as error:
        if error.errno == errno.ENOSPC:
            _fail("the disk is full. Free some space and run the same command again; it resumes.")
        if error.filename is None:
            raise
        _fail(f"{error.filename}: {error.strerror}.")


def _fail(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)
