"""The bundled recipes, run on tiny models."""

from pathlib import Path

import pandas as pd
import yaml

import rankstack
from rankstack.recipes import loader
from rankstack.recipes.schema import Recipe
from tests.support.planted import CUES, WRITERS
from tests.support.server import competent, serving

RECIPES = loader.bundled_names()
PUBLISHED = [name for name in RECIPES if not name.endswith(("/demo", "/cpu", "/quick", "/zero-shot"))]
ARCHITECTURES = {"mpnet": "mpnet", "deberta": "deberta-v2", "modernbert": "modernbert", "minilm": "bert", "": "qwen2"}


def run_shrunk(name, tiny, *overrides):
    """In the working folder, on planted rows that it leaves in `data`."""
    data = WRITERS[name.partition("/")[0]](Path("data"), 12)
    outside = {"question": "riry", "correct": "sisy", "answer": CUES[:8], "rationale": CUES[8:16]}
    pd.DataFrame(outside).to_csv("malalgoqa.csv")
    with serving(competent) as server:
        Path("tiny.yaml").write_text(yaml.safe_dump(_shrunk(name, tiny, server.url), sort_keys=False))
        return rankstack.run("tiny.yaml", *overrides, data=data)


def _shrunk(name, tiny, url):
    """The recipe with tiny models, short training and a scripted server. Its stages and wiring are untouched."""
    values = Recipe.load(name).values() | {"profile": "cpu", "runtime": {}, "extra": "."}
    values["split"]["folds"] = 2
    for stage in values["stages"].values():
        for writer in filter(None, [stage, stage.get("judge")]):
            if writer.get("api") or stage["kind"] == "synthesize":  # a random model writes nothing that parses
                writer |= {"api": {"model": "scripted", "base_url": url}, "backbone": None}
        if backbone := stage.get("backbone"):
            kind = next(kind for word, kind in ARCHITECTURES.items() if word in backbone["model"].lower())
            backbone |= {"model": tiny[kind], "engine": "transformers", "lora": backbone["lora"] and {"rank": 2}}
        if stage["kind"] == "reason":
            stage["max_new_tokens"] = 4
        if train := stage.get("train"):
            train |= {"epochs": 1, "evals": 1, "eval_queries": 4}
        for library in filter(None, map(stage.get, ("lightgbm", "catboost"))):
            library["rounds"] = 5
        stage["folds"] = stage["folds"] and [0, 1]
    return loader.escaped(values)
