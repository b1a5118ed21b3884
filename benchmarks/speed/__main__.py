"""Each kind of work beside its fastest peer. make bench EEDI=DIR NOTEBOOKS=DIR"""

import argparse
import json
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.speed.race import processor_limit
from benchmarks.speed.rig import RIG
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
}
ON_REQUEST = {
    "time-to-score": "time_to_score:time_to_score",
    "notebook-recall-train-longer": "notebooks:recall_train_longer",
    "llm-pairwise-score-vllm": "vllm:pairwise_score",
    "encode-int8": "int8:encode",
    "encode-int8-mpnet": "int8:encode_with_mpnet",
}
OF_ALL_LENGTHS = ("notebook-recall-train", "time-to-score", "encode-int8")  # and the rows whose names start so
SHOWN = ("name", "peer", "ratio", "token_ratio", "share_of_limit", "metric", "peer_metric")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed")
    parser.add_argument("eedi", type=Path)
    parser.add_argument("notebooks", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS | ON_REQUEST, default=list(ROWS))
    parser.add_argument("--lengths", choices=LENGTHS, default="all", help="Or the shortest or longest quarter.")
    parser.add_argument("--output", type=Path, default=Path("build/bench.json"))
    parser.add_argument("--no-onednn", action="store_true", help="Leave rankstack the peers' matrix products.")
    arguments = parser.parse_args()
    if arguments.no_onednn:
        onednn.is_faster = lambda: False
    data, limit, results = Data(arguments.eedi, arguments.notebooks, arguments.lengths), processor_limit(), []
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.rows:
        if arguments.lengths != "all" and name.startswith(OF_ALL_LENGTHS):
            continue
        found = resolve_name(f"{__package__}.{(ROWS | ON_REQUEST)[name]}")(data)
        RIG.runtime.free_memory()
        share = found.get("gflops", 0) / limit or None
        results.append({"name": name, **found, "share_of_limit": share, "lengths": arguments.lengths})
        arguments.output.write_text(json.dumps(results, indent=2) + "\n")
        print(f"{name}: {found['ratio']:.2f}x", flush=True)
    table = terminal.table([{key: row.get(key) for key in SHOWN} for row in results])
    print(f"\n{table}\n\nThe limit is {limit:,.0f} GFLOP/s in {RIG.dtype}. Wrote {arguments.output}")


if __name__ == "__main__":
    main()
