"""The table of estimates in docs/gpus.md. python -m benchmarks.estimates EEDI NOTEBOOKS RETRIEVAL [RECIPE…]

It is `plan` under `kaggle-t4` and under `gpu`, on these data folders. So that every machine prints the same table, the
published shapes always stand in for Qwen, SFR and DeBERTa, with SmolLM2's and ModernBERT's tokenizers. Eedi's own
questions stand in for MalAlgoQA. It exits with 1 if a recipe won't fit two T4s, or 7 hours.
"""

import sys
import tempfile
from pathlib import Path

import rankstack
from rankstack.core.units import human_duration, human_size
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import Recipe
from tests.support.published import PUBLISHED, RECIPES
from tests.support.shapes import TOKENIZERS, standing_in, too_large_to_predict

MOST_SECONDS = 7 * 3600
COMPETITION_NOTEBOOKS, MALALGOQA_ROWS = 139_256, 2400


def training_set(name, data):
    recipe = Recipe.load(name, settings={"data": data})
    return recipe.plugin.read_train(recipe.data_path)


def write_malalgoqa(eedi, folder):
    data = training_set("eedi/best", eedi)
    labels = data.labels[:MALALGOQA_ROWS]
    rows = data.queries.loc[labels["query"], ["question", "correct", "answer"]]
    rows.assign(rationale=data.column("item", "misconception", labels["item"])).to_csv(Path(folder, "malalgoqa.csv"))


def row(name, data, scratch):
    """The recipe's cells in the table, and whether it fits."""
    overrides = [*standing_in(name, scratch, TOKENIZERS), f"data={data}", f"extra={scratch}", f"cache={scratch}/cache"]
    plan = rankstack.plan(name, *overrides, "profile=kaggle-t4")
    found, predictors = plan.estimate, Graph(Recipe.load(name)).predictors
    assert not found.uncounted, found.uncounted
    slowest = max(found.seconds, key=lambda stage: found.seconds[stage].test)
    placed = [each["GPU to score"] for each in plan.stages if each["stage"] in predictors and "GPU to score" in each]
    training = ""
    if name in PUBLISHED:
        seconds = rankstack.plan(name, *overrides, "profile=gpu", "runtime.processes=1").estimate.run_seconds
        if not (train := training_set(name, data)).shared:
            seconds *= COMPETITION_NOTEBOOKS / train.queries["pool"].nunique()
        training = f"{seconds / 3600:.1f}"
    cells = [
        f"`{name}`",
        human_duration(found.test_seconds),
        f"`{slowest}`, {human_duration(found.seconds[slowest].test)}",
        max((each.partition(",")[0] for each in placed), key=lambda size: ("GiB" in size, float(size.split()[0]))),
        human_size(found.bundle_bytes),
        human_size(found.quantised_bundle_bytes) if found.quantised_bundle_bytes < found.bundle_bytes else "",
        training,
    ]
    return cells, found.test_seconds <= MOST_SECONDS and not too_large_to_predict(name, plan)


def main(eedi, notebooks, retrieval, *names):
    folders, all_fit = {"eedi": eedi, "ai4code": notebooks, "retrieval": retrieval}, True
    print("| recipe | hidden test | slowest stage | most of a T4 | bundle | quantised | H100-hours to train |")
    print("| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        write_malalgoqa(eedi, scratch)
        for name in names or RECIPES:
            cells, fits = row(name, folders[name.partition("/")[0]], scratch)
            print(f"| {' | '.join(cells)} |", flush=True)
            all_fit &= fits
    sys.exit(not all_fit)


if __name__ == "__main__":
    main(*sys.argv[1:])
