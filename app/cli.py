"""The command line. Each command is a thin call into the Python API."""

import errno
import sys
import time
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import rankstack
from rankstack.core.errors import UserError

STARTED = time.monotonic()  # a time budget covers the imports too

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
    """Write a submission for new data with a run or a bundle. time_budget=9h sets a deadline."""
    print(rankstack.predict(run, *overrides or (), output=output, started=STARTED))


@app.command()
def evaluate(
    sources: Annotated[list[str], typer.Argument(help="Runs' folders and submissions' files; then any KEY=VALUE.")],
    labels: Annotated[Path, typer.Option(help="The test's qrels or labels, or a competition's solution.")],
    metric: Annotated[
        list[str] | None, typer.Option("--metric", "-m", help="Such as MAP@1000. Rows are compared by the first.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A .csv file for the table.")] = None,
    per_query: Annotated[Path | None, typer.Option(help="A .csv file for each query's values.")] = None,
) -> None:
    """Measure each stage of a run, or any submission, on labelled test data."""
    print(rankstack.evaluate(*sources, labels=labels, metrics=metric or (), output=output, per_query=per_query))


@app.command()
def plan(
    recipe: Recipe,
    overrides: Overrides = None,
    probe: Annotated[
        bool, typer.Option("--probe", help="Time a few real steps, and project each stage's time.")
    ] = False,
) -> None:
    """Check a recipe, and show what a run would do and what GPU memory it would take."""
    print(rankstack.plan(recipe, *overrides or (), probe=probe))


@app.command()
def compare(
    sources: Annotated[list[str], typer.Argument(help="A study, such as studies/demo, or runs; then any KEY=VALUE.")],
    output: Annotated[list[Path] | None, typer.Option("--output", "-o", help="A .html, .csv or .md file.")] = None,
) -> None:
    """Compare runs or one run's stages, or run a study. Exits with 1 if one of its cells failed."""
    print(comparison := rankstack.compare(*sources, output=output or ()))
    raise typer.Exit(bool(comparison.failures))


@app.command()
def tune(
    source: Annotated[str, typer.Argument(help="The folder of a run, or a recipe that has a search section.")],
    overrides: Overrides = None,
    output: Annotated[
        list[Path] | None,
        typer.Option("--output", "-o", help="A .csv table; for a run a .html report, and for a recipe a .yaml file."),
    ] = None,
) -> None:
    """Fit a run to predict_budget=TIME, or search a recipe for train_budget=TIME. Also errors=true, curve=true."""
    print(rankstack.tune(source, *overrides or (), output=output or (), started=STARTED))


@app.command()
def export(
    run: SavedRun,
    bundle: Annotated[Path, typer.Argument(help="The folder to write.")],
    overrides: Overrides = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge each language model's adapter into its base.")] = False,
    quantize: Annotated[
        Literal["nf4", "awq", "gptq"] | None, typer.Option(help="Save language models in 4 bits.")
    ] = None,
    attach: Annotated[
        list[str] | None, typer.Option(metavar="MODEL=HANDLE", help="Take this base model from Kaggle, not a copy.")
    ] = None,
    wheels: Annotated[bool, typer.Option(help="Download the libraries that the notebook installs.")] = True,
    probes: Annotated[bool, typer.Option(help="Score a few queries, for `verify` to compare with.")] = True,
    python: Annotated[str, typer.Option(help="Kaggle's Python, which decides the wheels.")] = "3.12",
    cuda: Annotated[int, typer.Option(help="Kaggle's CUDA, 12 or 13, which decides vLLM's version.")] = 12,
    user: Annotated[str | None, typer.Option(help="Your name on Kaggle, if not $KAGGLE_USERNAME.")] = None,
) -> None:
    """Bundle a run with all that it needs to predict offline, and a Kaggle notebook."""
    handles = {model: handle for model, _, handle in (each.rpartition("=") for each in attach or ())}
    options: dict[str, Any] = {"merge": merge, "quantize": quantize, "python": python, "cuda": cuda, "user": user}
    options |= {"attach": handles, "download_wheels": wheels, "save_probes": probes}
    print(rankstack.export(run, bundle, *overrides or (), **options))


@app.command()
def verify(
    bundle: Annotated[Path, typer.Argument(help="The folder that export wrote.")], overrides: Overrides = None
) -> None:
    """Check that a bundle's models score here as they did at export. Exits with 1 if one doesn't."""
    print(verification := rankstack.verify(bundle, *overrides or ()))
    raise typer.Exit(bool(verification.failures))


@app.command()
def cache(
    folder: Annotated[Path | None, typer.Argument(help="The cache, if not the default one.")] = None,
    prune: Annotated[str | None, typer.Option(metavar="AGE", help="Remove what is unused for 30d, say, or 0.")] = None,
) -> None:
    """Show the cache's size, or prune it. Saved runs don't need it."""
    print(rankstack.cache_usage(folder, prune=prune))


@app.command()
def join(
    coordinator: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The run's runtime.coordinator.")],
    cache: Annotated[Path | None, typer.Option(help="The run's cache, which all machines share.")] = None,
) -> None:
    """Add this machine to a run that trains on several."""
    print(f"Helped to train {rankstack.join(coordinator, cache)} models.")


def main() -> None:
    try:
        app()
    except UserError as error:
        _fail(str(error))
    except OSError as error:
        if error.errno == errno.ENOSPC:
            _fail("the disk is full. Free some space and run the same command again.")
        if error.filename is None:
            raise
        _fail(f"{error.filename}: {error.strerror}.")


def _fail(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)
