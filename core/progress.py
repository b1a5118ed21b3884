"""Messages and progress. Both go to stderr, which leaves stdout to results."""

import os
import sys
from typing import Any

from tqdm import tqdm

SECONDS_BETWEEN_LOG_LINES = 30
LINE = "{desc}: {n:,}/{total:,}{unit}, {remaining} left{postfix}"


def say(message: str) -> None:
    if _is_follower():
        return
    if sys.stderr.isatty():
        tqdm.write(message, file=sys.stderr)  # above any bars
    else:
        print(message, file=sys.stderr, flush=True)


def progress(description: str, total: int, unit: str, initial: int = 0) -> Any:
    """Shows the time left: as a bar on a terminal, and elsewhere as a line now and then."""
    common = {"desc": description, "total": total, "initial": initial, "unit": f" {unit}", "smoothing": 0.05}
    if sys.stderr.isatty():
        return tqdm(**common, leave=False, disable=_is_follower())
    pause = SECONDS_BETWEEN_LOG_LINES
    return _Lines(**common, delay=pause, mininterval=pause, miniters=1, ncols=0, bar_format=LINE, leave=False)


def _is_follower() -> bool:
    """Of processes that train together, only the first speaks."""
    return os.environ.get("RANK", "0") != "0"


class _Lines(tqdm):  # type: ignore[misc]
    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:  # else it is being wiped
            say(str(self))
        return False
