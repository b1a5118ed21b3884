"""Whether `predict` keeps to its budget. python -m benchmarks.time_budget RUN DATA FOLDER BUDGET… [KEY=VALUE…]

Each budget is a command of its own, timed from outside. Its submission stays in FOLDER, to be scored.
"""

import subprocess
import sys
import time
from pathlib import Path


def main(run, data, folder, *arguments):
    overrides = [each for each in arguments if "=" in each]
    for budget in (each for each in arguments if each not in overrides):
        command = [sys.executable, "-m", "rankstack", "predict", run, f"data={data}", f"time_budget={budget}"]
        started = time.perf_counter()
        subprocess.run([*command, *overrides, "--output", Path(folder, f"{budget}.csv")], check=True)
        print(f"Given {budget}, it took {time.perf_counter() - started:.1f} s.\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
