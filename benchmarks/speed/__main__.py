import argparse
import json
from pathlib import Path

from benchmarks.speed import encoders, language_models, notebooks
from benchmarks.speed.race import processor_limit
from benchmarks.speed.texts import Data
from rankstack import display

ROWS = {
    "two-tower-train": encoders.two_tower_train,
    "notebook-recall-train": notebooks.recall_train,
    "cross-encoder-train": encoders.cross_encoder_train,
    "llm-pairwise-train": language_models.pairwise_train,
    "llm-pairwise-score": language_models.pairwise_score,
    "llm-listwise-train": language_models.listwise_train,
    "encode": encoders.encode,
    "cross-encoder-score": encoders.cross_encoder_score,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed")
    parser.add_argument("eedi", type=Path)
    parser.add_argument("notebooks", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--output", type=Path, default=Path("build/bench.json"))
    arguments = parser.parse_args()
    data, limit, results = Data(arguments.eedi, arguments.notebooks), processor_limit(), []
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.rows:
        found = ROWS[name](data)
        results.append({"name": name, **found, "share_of_limit": found["gflops"] / limit})
        arguments.output.write_text(json.dumps(results, indent=2) + "\n")
        print(f"{name}: {found['ratio']:.2f}x", flush=True)
    print(f"\n{display.table(results)}\n\nThe float32 limit is {limit:.0f} GFLOP/s. Wrote {arguments.output}")


if __name__ == "__main__":
    main()
