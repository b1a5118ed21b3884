"""The report's charts, as SVG images to embed."""

import base64
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

INK, ACCENT, FAINT = "#33383f", "#2563a8", "#c5cbd3"
STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,
    "svg.hashsalt": "rankstack",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": FAINT,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}
MARKERS = "osD^vP*X"


def quality_and_cost(points: Mapping[str, tuple[float, float]], metric: str) -> str:
    """From each system's milliseconds a query and metric. A line joins those that nothing cheaper beats."""
    with _chart() as (axes, image):
        front = pd.DataFrame(sorted(points.values()), columns=["cost", "value"])
        front = front[front["value"] >= front["value"].cummax()]
        axes.step(front["cost"], front["value"], where="post", color=FAINT, linewidth=1)
        for number, point in enumerate(points.values()):
            axes.plot(*point, linestyle="", markersize=7, **_look(number))
        _finish(axes, "milliseconds a query", metric, list(points), axes.lines[1:], logarithmic=True)
    return image[0]


def frontier(points: pd.DataFrame, metric: str) -> str:
    """From rows of `seconds` and `value`, which say whether they are `on_frontier`, `chosen` or the run `as_it_is`."""
    with _chart() as (axes, image):
        axes.plot("seconds", "value", ".", data=points, color=FAINT, markersize=4)
        axes.step("seconds", "value", data=points[points["on_frontier"]], where="post", color=ACCENT, linewidth=1.3)
        axes.plot("seconds", "value", "s", data=points[points["as_it_is"]], color=INK, markersize=7)
        axes.plot("seconds", "value", "*", data=points[points["chosen"]], color="C1", markersize=11)
        names = ["tried", "frontier", "the run as it is", "chosen"]
        _finish(axes, "seconds to predict", metric, names, axes.lines, logarithmic=True)
    return image[0]


def curves(lines: Mapping[str, pd.Series], across: str, up: str, depths: bool = False) -> str:
    with _chart() as (axes, image):
        for number, line in enumerate(lines.values()):
            axes.plot(line.index, line, linewidth=1.3, markersize=4 * depths, **_look(number))
        _finish(axes, across, up, list(lines), axes.lines, logarithmic=depths)
        if depths:
            axes.set_xticks(line.index)
    return image[0]


def bars(values: pd.Series, labels: list[str], across: str) -> str:
    with _chart(height=0.75 + 0.26 * len(values)) as (axes, image):
        drawn = axes.barh(range(len(values)), values, color=ACCENT, height=0.6, tick_label=values.index)
        axes.bar_label(drawn, labels, padding=4)
        axes.margins(x=0.3)
        axes.locator_params("x", nbins=5)
        axes.invert_yaxis()
        axes.set_xlabel(across)
    return image[0]


def _look(number: int) -> dict[str, str]:
    return {"color": f"C{number % 10}", "marker": MARKERS[number % len(MARKERS)]}


def _finish(axes: Any, across: str, up: str, names: list[str], lines: Any, logarithmic: bool) -> None:
    if logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        low, high = axes.get_xlim()
        if high < 20 * low:  # else there might be no labelled tick
            axes.set_xlim(low / 4, high * 4)
    axes.set(xlabel=across, ylabel=up)
    axes.grid()
    axes.legend(lines, [f" {name[:32]}" for name in names], loc="upper left", bbox_to_anchor=(1, 1), handletextpad=0.1)


@contextmanager
def _chart(height: float = 3.0) -> Iterator[tuple[Any, list[str]]]:
    """Yield axes, and a list that then receives the image's address."""
    with matplotlib.rc_context(STYLE):
        figure, image, svg = Figure((5.6, height), layout="constrained"), list[str](), io.BytesIO()
        yield figure.subplots(), image
        figure.savefig(svg, format="svg", metadata={"Date": None})
    image.append(f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}")
