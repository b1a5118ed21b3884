"""The kernels and host syncs of each head's training step, on a simulated GPU. python -m benchmarks.kernels"""

import tempfile
from pathlib import Path

from benchmarks.scale import generated
from rankstack.recipes.schema import Recipe
from rankstack.reports import terminal
from tests.support.building import task
from tests.support.step_counts import HEADS, count_step, settings_of
from tests.support.tiny import save_tiny

NOTEBOOKS = (2, 20)
# Counts are of passes, not of their length, so short texts give them sooner.
SHORT_TEXTS = {"query": "{markdown:2}", "item": "{code:2}"}


def main():
    batch_tokens, rows = Recipe.load("ai4code/best").runtime.batch_tokens, []
    with tempfile.TemporaryDirectory() as folder:
        generated.write_notebooks(Path(folder, "data"), max(NOTEBOOKS), 0)
        data = task("ai4code").read_train(Path(folder, "data"))
        pools = data.queries["pool"]
        tiny = {kind: save_tiny(kind, Path(folder, kind)) for kind in {kind for _, kind in HEADS.values() if kind}}
        for title in HEADS:
            (kind, settings), row = settings_of(title, tiny), {"head": title}
            for count in NOTEBOOKS:
                notebooks = data.select(pools.isin(pools.unique()[:count]))
                counts = count_step(kind, settings and settings | SHORT_TEXTS, notebooks, batch_tokens)
                row |= {f"{name}, {count} notebooks": value for name, value in counts.items()}
            rows.append(row)
    print(terminal.table(rows))


if __name__ == "__main__":
    main()
