"""Each case is a rankstack command, timed and weighed from outside. make scale"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.scale import generated
from rankstack.reports import terminal

HERE = Path(__file__).parent
TRAIN, TEST, ITEMS, QUERIES = 139_000, 20_000, 1_000_000, 2_000


def measured(case, *arguments):
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-m", "rankstack", *arguments]).pid, 0)
    if status:
        sys.exit(f"{case} failed.")
    return {"case": case, "seconds": round(time.perf_counter() - started), "peak GB": usage.ru_maxrss * 1024 / 1e9}


def run(case, recipe, data, work):
    return measured(case, "run", HERE / recipe, f"data={data}", f"output={work}/run", f"cache={work}/cache")


def notebooks(folder, work, part):
    train, test = TRAIN // part, TEST // part
    data = _made(folder / f"notebooks-{train}", generated.write_notebooks, train, test)
    yield run(f"run, on {train:,} and {test:,} notebooks", "notebooks.yaml", data, work)
    predict = ["predict", f"{work}/run", f"data={data}", "submit=fusion", "-o", f"{work}/submission.csv"]
    yield measured(f"predict, on {test:,} notebooks", *predict)


def catalogue(folder, work):
    data = _made(folder / "catalogue", generated.write_catalogue, ITEMS, QUERIES)
    yield run(f"run, with exact recall over {ITEMS:,} items", "catalogue.yaml", data, work)


def _made(folder, write, *sizes):
    """In another process, since a command's peak memory starts from its parent's."""
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as work, ProcessPoolExecutor(1) as pool:
            pool.submit(write, Path(work, "data"), *sizes).result()
            Path(work, "data").rename(folder)
    return folder


CASES = {"tenth": partial(notebooks, part=10), "full": partial(notebooks, part=1), "catalogue": catalogue}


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
