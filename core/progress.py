"""Messages and progress bars. Both go to stderr, which leaves stdout to results."""

import sys
from typing import Any

from tqdm.auto import tqdm


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def progress(description: str, total: int, unit: str, initial: int = 0) -> Any:
    """A bar with the time left. Short work shows none, and a log file gets two updates a minute."""
    interval = 0.5 if sys.stderr.isatty() else 30
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        unit=f" {unit}",
        delay=max(interval, 2),
        mininterval=interval,
        maxinterval=60,
        smoothing=0.05,
        leave=False,
    )
