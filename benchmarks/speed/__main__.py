"""Each kind of work beside its fastest peer. make bench EEDI=DIR NOTEBOOKS=DIR SCIFACT=DIR"""

import argparse
import json
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.speed.rig import RECIPES_ENCODERS, RIG
from benchmarks.speed.texts import LENGTHS, Data
from rankstack.backbones.fastpaths import onednn
from rankstack.reports import terminal

# By name, since some peers can't be installed side by side.
ROWS = {
    "two-tower-train": "encoders:two_tower_train",
    "notebook-recall-train": "notebooks:recall_train",
    "cross-encoder-train": "encoders:cross_encoder_train",
    "llm-pairwise-train": "language_models:pairwise_train",
    "llm-pairwise-score": "language_models:pairwise_score",
    "llm-listwise-train": "language_models:listwise_train",
    "encode": "encoders:encode",
    "cross-encoder-score": "encoders:cross_encoder_score",
    "rank-one": "serving:rank_one",
    "rank-many": "serving:rank_many",
    **{f"two-tower-train-{name}": f"encoders:two_tower_train_with {name}" for name in (*RECIPES_ENCODERS, "deberta")},
    **{f"encode-{name}": f"encoders:encode_with {name}" for name in RECIPES_ENCODERS},
    "bm25-run": "bm25:run",
}
ON_REQUEST = {
    "time-to-score": "time_to_score:eedi",
    "time-to-score-scifact": "time_to_score:scifact",
    "time-to-score-notebooks": "time_to_score:notebooks",
    "notebook-recall-train-longer": "notebooks:recall_train_longer",
    "llm-pairwise-score-vllm": "vllm:pairwise_score",
    "encode-int8": "int8:encode",
    "encode-int8-mpnet": "int8:encode_with_mpnet",
}
OF_ALL_LENGTHS = ("notebook-recall-train", "time-to-score", "encode-int8", "bm25")  # and the rows whose names start so
NEED_SCIFACT = ("bm25-run", "time-to-score-scifact")
SHOWN = ("name", "peer", "precision", "ratio", "token_ratio", "share_of_limit", "metric", "peer_metric")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed")
    parser.add_argument("eedi", type=Path)
    parser.add_argument("notebooks", type=Path)
    parser.add_argument("--scifact", type=Path, help="Without it, the rows that need it are left out.")
    parser.add_argument("--rows", nargs="+", choices=ROWS | ON_REQUEST, default=list(ROWS))
    parser.add_argument("--lengths", choices=LENGTHS, default="all", help="Or the shortest or longest quarter.")
    parser.add_argument("--output", type=Path, default=Path("build/bench.json"))
    parser.add_argument(
        "--onednn", action="store_true", help="Let rankstack use a matrix library that the peers don't."
    )
    arguments = parser.parse_args()
    if not arguments.onednn:
        onednn.is_faster = lambda: False
    data, results = Data(arguments.eedi, arguments.notebooks, arguments.scifact, arguments.lengths), []
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.rows:
        if arguments.lengths != "all" and name.startswith(OF_ALL_LENGTHS):
            continue
        if name in NEED_SCIFACT and not arguments.scifact:
            continue
        function, *given = (ROWS | ON_REQUEST)[name].split()
        found = resolve_name(f"{__package__}.{function}")(*given, data)
        RIG.runtime.free_memory()
        results.append({"name": name, "share_of_limit": None, **found, "lengths": arguments.lengths})
        arguments.output.write_text(json.dumps(results, indent=2) + "\n")
        print(f"{name}: {found['ratio']:.2f}x", flush=True)
    table = terminal.table([{key: row.get(key) for key in SHOWN} for row in results])
    print(f"\n{table}\n\nWrote {arguments.output}")


if __name__ == "__main__":
    main()
