"""Each case is a rankstack command, timed and weighed from outside. make scale"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.scale import generated
from rankstack.reports import terminal

HERE = Path(__file__).parent
TRAIN, TEST, ITEMS, QUERIES = 139_000, 20_000, 1_000_000, 2_000
LEXICAL_ITEMS, WORDS_AN_ITEM = 200_000, 25
LONG_NOTEBOOK = [3300, 1700]  # code and markdown cells
SECONDS_BETWEEN_READINGS = 0.5


def measured(case, *arguments):
    """Memory is the peak of all its processes' proportional set sizes, which count a shared page once."""
    started, peak, worker = time.perf_counter(), 0, 0
    command = psutil.Popen([sys.executable, "-m", "rankstack", *arguments])
    while command.poll() is None:
        with suppress(psutil.Error):  # one has just ended
            own, *children = (each.memory_full_info() for each in (command, *command.children(recursive=True)))
            peak = max(peak, own.pss + sum(each.pss for each in children))
            worker = max([worker, *(each.uss for each in children)])
        time.sleep(SECONDS_BETWEEN_READINGS)
    if command.returncode:
        sys.exit(f"{case} failed.")
    row = {"case": case, "seconds": round(time.perf_counter() - started), "peak GB": peak / 1e9}
    return row | {"a child's own GB": worker / 1e9 or None}


def run(case, recipe, data, work, *overrides):
    places = [f"data={data}", f"output={work}/run", f"cache={work}/cache"]
    return measured(case, "run", HERE / recipe, *places, *overrides)


def notebooks(folder, work, part):
    train, test = TRAIN // part, TEST // part
    data = _made(folder / f"notebooks-{train}", generated.write_notebooks, train, test)
    yield run(f"run, on {train:,} and {test:,} notebooks", "notebooks.yaml", data, work)
    predict = ["predict", f"{work}/run", f"data={data}", "submit=fusion", "-o", f"{work}/submission.csv"]
    yield measured(f"predict, on {test:,} notebooks", *predict)


def best(folder, work):
    data = _made(folder / "best", generated.write_notebooks, TRAIN, 100)
    yield run(f"ai4code/best, on {TRAIN:,} notebooks", "best.yaml", data, work)
    yield run(
        "its neural stages again, in two processes", "best.yaml", data, work, "vars.seed=1", "runtime.processes=2"
    )


def long_notebook(folder, work):
    """The largest group goes to fold 0, so the model of fold 1 trains on it."""
    data = _made(folder / "long", generated.write_notebooks, 40, 1, LONG_NOTEBOOK)
    folds = [f"stages.{name}.folds=[1]" for name in ("lexical", "first_use", "rerank", "context")]
    settings = ["split={folds: 2, holdout: false}", *folds, "stages.fusion.folds=[1]", "vars.epochs=1"]
    case = f"ai4code/best, with a notebook of {sum(LONG_NOTEBOOK):,} cells to train on, and one to predict"
    yield run(case, "best.yaml", data, work, *settings)


def catalogue(folder, work):
    data = _made(folder / "catalogue", generated.write_catalogue, ITEMS, QUERIES)
    yield run(f"run, with exact recall over {ITEMS:,} items", "catalogue.yaml", data, work)


def lexical(folder, work):
    data = _made(folder / "lexical", generated.write_catalogue, LEXICAL_ITEMS, QUERIES // 4, WORDS_AN_ITEM)
    case = f"run, with the default lexical stage over {LEXICAL_ITEMS:,} items"
    yield run(case, "catalogue.yaml", data, work, "stages={recall: null, words: {kind: lexical}}")


def _made(folder, write, *sizes):
    """In another process, which gives its memory back."""
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as work, ProcessPoolExecutor(1) as pool:
            pool.submit(write, Path(work, "data"), *sizes).result()
            Path(work, "data").rename(folder)
    return folder


CASES = {
    "tenth": partial(notebooks, part=10),
    "full": partial(notebooks, part=1),
    "best": best,
    "long": long_notebook,
    "catalogue": catalogue,
    "lexical": lexical,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale")
    parser.add_argument("folder", type=Path, help="It keeps the generated data for next time.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments, rows = parser.parse_args(), []
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.cases:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as work:
            rows += CASES[name](arguments.folder.resolve(), work)
    print(f"\n{terminal.table(rows)}")


if __name__ == "__main__":
    main()
