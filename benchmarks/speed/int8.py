"""Whether int8 would pay on a CPU: rankstack's own tokens and batches through ONNX Runtime, against its float32.

The other peer is sentence-transformers' own int8, through OpenVINO. MAP@25 is on a sample of Eedi's training queries,
and each int8's change from float32 has a paired 95% interval.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import torch
from onnxruntime.quantization import quantize_dynamic
from sentence_transformers import SentenceTransformer, export_static_quantized_openvino_model
from transformers import AutoModel

from benchmarks.speed.encoders import side_texts, two_tower
from benchmarks.speed.race import SCORING, Side, at_best_batch, race, timed
from benchmarks.speed.rig import ENCODER, RIG
from rankstack.backbones.batching import by_length, in_original_order
from rankstack.comparing.statistics import interval
from rankstack.core.data import SIDES
from rankstack.core.metrics import average_precision
from rankstack.core.templates import Piece
from rankstack.stages.search import search_vectors
from rankstack.tasks.ai4code import AI4Code
from rankstack.tasks.eedi import DEPTH, Eedi

CALIBRATION_TEXTS, MEASURED_QUERIES = 64, 1000


def encode_with_mpnet(data):
    return encode(data, "sentence-transformers/all-mpnet-base-v2", texts_of_a_kind=25)


@torch.no_grad()
def encode(data, model=ENCODER, texts_of_a_kind=300):
    head, cells = two_tower(Eedi, model=model).eval(), two_tower(AI4Code, model=model)
    rows = data.eedi.data.select(data.eedi.data.sample(MEASURED_QUERIES))
    queries, items = (side_texts(head, rows, side, rows.table(side).index) for side in SIDES)
    markdown, code = (side_texts(cells, data.notebooks, side, data.notebooks.table(side).index) for side in SIDES)
    rng, kinds = np.random.default_rng(0), (queries, items, markdown, code)
    samples = [[kind[row] for kind in kinds for row in rng.choice(len(kind), texts_of_a_kind)] for _ in range(4)]

    def tokens(texts):
        return head.embedder.tokenise([[Piece(text)] for text in texts], "query")

    def through_openvino(texts, size):
        return openvino.encode(texts, batch_size=size, convert_to_tensor=True)

    def precisions(side):
        scores = search_vectors(rows, side.work(queries)[1], side.work(items)[1], 1, DEPTH)
        return average_precision(rows, scores, DEPTH).to_numpy()

    def change(side):
        differences = precisions(side) - exact
        return differences.mean(), interval(differences, np.ones(len(exact)), rows.queries["group"].to_numpy())

    openvino = _openvino(model, queries[:CALIBRATION_TEXTS])
    converting, onnx = timed(_onnx)(model, head.embedder.backbone, tokens(queries[:2]))
    ours = Side(head.embedder.backbone.model, timed(lambda texts: head.embedder(tokens(texts))))
    peers = at_best_batch("sentence-transformers, OpenVINO", None, through_openvino, samples[0], RIG.batch_sizes)
    peers["rankstack's batches, ONNX Runtime"] = Side(None, timed(lambda texts: onnx(tokens(texts))))
    found, exact = race(ours, peers, samples, SCORING, tolerance=None), precisions(ours)
    changes = {name: change(side) for name, side in peers.items()}
    metrics = {"metric": exact.mean(), "peer_metric": exact.mean() + changes[found["peer"]][0]}
    return found | metrics | {"changes": changes, "seconds_to_convert": converting}


def _onnx(name, backbone, example):
    """Converted here and not downloaded, as a tuned model would have to be."""
    model, inputs = AutoModel.from_pretrained(name, attn_implementation="eager"), backbone.inputs(example)
    any_shape = dict.fromkeys(inputs, (torch.export.Dim.DYNAMIC,) * 2)
    graph = torch.onnx.export(model, kwargs=inputs, dynamic_shapes=any_shape).model_proto
    del graph.graph.value_info[:]  # the quantiser infers shapes again, and stumbles over the exporter's
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        # Without a bit to spare, sums overflow on processors that lack VNNI.
        quantize_dynamic(graph, file := f"{folder}/int8.onnx", ["MatMul"], per_channel=True, reduce_range=True)
        session = onnxruntime.InferenceSession(file, options)

    def embed(sequences):
        groups, vectors = by_length([len(each.ids) for each in sequences], 4096, 128), []
        for group in groups:
            inputs = {name: ids.numpy() for name, ids in backbone.inputs([sequences[row] for row in group]).items()}
            states = session.run(None, inputs)[0]
            vectors.append(torch.from_numpy(inputs["attention_mask"][:, None].astype(np.float32) @ states)[:, 0])
        return torch.nn.functional.normalize(in_original_order(vectors, groups))

    return embed


def _openvino(name, calibration):
    with tempfile.TemporaryDirectory() as folder:
        (texts := Path(folder, "texts")).mkdir()
        pd.DataFrame({"text": calibration}).to_parquet(texts / "train.parquet")
        model = SentenceTransformer(name, backend="openvino")
        model.save(saved := f"{folder}/model")
        export_static_quantized_openvino_model(model, None, saved, str(texts), "default", "train", "text")
        file = {"file_name": "openvino/openvino_model_qint8_quantized.xml"}
        return SentenceTransformer(saved, backend="openvino", model_kwargs=file)
