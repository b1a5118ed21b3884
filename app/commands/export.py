"""`export`: a run with all that it needs to predict offline, and a Kaggle notebook that does."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from rankstack.artifacts.bundle import kaggle, probes, wheels
from rankstack.artifacts.bundle.calibration import drift, measure, training_queries
from rankstack.artifacts.bundle.privacy import wipe_local_paths, without_local_paths
from rankstack.artifacts.bundle.weights import BASE, Weights
from rankstack.artifacts.protected_files import first_among, inputs_of
from rankstack.artifacts.saved_run import (
    CATALOGUE,
    FOLDS,
    METRICS,
    TRUST,
    SavedRun,
    check_output,
    distrusted,
    own_files,
    with_own_code,
    writing_run,
)
from rankstack.backbones.config import QUANTISERS
from rankstack.backbones.quantization import Method
from rankstack.core.errors import UserError, require_extra
from rankstack.core.files import StrPath, copy_files, files_under, is_within
from rankstack.core.progress import say
from rankstack.core.settings import Settings, parse
from rankstack.core.units import human_size
from rankstack.pipeline.cache import Cache
from rankstack.pipeline.datasets import TEST, Part
from rankstack.pipeline.score import Scoring
from rankstack.recipes import loader, registry
from rankstack.recipes.schema import Recipe, error_context
from rankstack.reports.display import Block, Displayed


class ExportConfig(Settings):
    quantize: Method | None
    python: Annotated[str, Field(pattern=r"^3\.(1[1-9]|[2-9]\d)$")]
    cuda: wheels.Cuda


@dataclass(frozen=True, repr=False)
class Bundle(Displayed):
    folder: Path
    sizes: dict[str, int]  # bytes, by top-level folder
    drift: dict[str, dict[str, float]]  # by stage, where weights were rewritten
    to_do: list[str]  # before it can be pushed

    def __fspath__(self) -> str:
        return str(self.folder)

    def blocks(self) -> list[Block]:
        sizes = [{"part": name, "size": human_size(size)} for name, size in self.sizes.items()]
        tables: list[list[dict[str, Any]]] = [[*sizes, {"part": "all", "size": human_size(sum(self.sizes.values()))}]]
        if self.drift:
            tables.append([{"stage": name, **figures} for name, figures in self.drift.items()])
        return [*tables, kaggle.instructions(self.folder), *self.to_do]


def export(
    run: StrPath,
    bundle: str | Path,
    *overrides: str,
    merge: bool = False,
    quantize: Method | None = None,
    attach: Mapping[str, str] | None = None,
    download_wheels: bool = True,
    save_probes: bool = True,
    python: str = "3.12",
    cuda: int = 12,
    user: str | None = None,
    **settings: Any,
) -> Bundle:
    """Bundle a run with all that it needs to predict offline, and a Kaggle notebook.

    Args:
        run: The output folder of a run.
        bundle: The folder to write.
        overrides: As for `predict`. They stay in the bundle, as do `settings`.
        merge: Merge each language model's adapter into its base.
        quantize: Save language models in 4 bits, by this method.
        attach: The Kaggle handles of base models to attach there in place of a copy, by model name.
        download_wheels: Download the libraries that rankstack runs on here, but for the large ones in Kaggle's image.
        save_probes: Score a few training queries with each model, for `verify` to compare with.
        python: Kaggle's Python version, which decides the wheels.
        cuda: Kaggle's CUDA version, which decides vLLM's.
        user: Your name on Kaggle, if not `$KAGGLE_USERNAME`.
    """
    saved, folder = SavedRun(run), Path(bundle).expanduser()
    config = parse(ExportConfig, {"quantize": quantize, "python": python, "cuda": cuda})
    graph = saved.open(loader.read_overrides(overrides, settings))
    _check_target(saved, graph.recipe, folder)
    for name in graph.predictors:
        with error_context(f"stages.{name}"):
            graph.applied[name].check_offline()
    if quantize:
        require_extra(*QUANTISERS[quantize], f"quantising to {quantize.upper()}")
    weights = Weights(graph, saved, merge, quantize, attach or {})
    names = kaggle.Names.of(folder, user)
    plugins = registry.outside_packages(graph.recipe.component_names())
    to_do = kaggle.left_open(names, graph.recipe.plugin)
    to_do += [f"First put a wheel of the plugin {name} in {folder / wheels.FOLDER}." for name in plugins]
    needs_data = weights.rewrites or (weights.checkpoints and (save_probes or saved.catalogue() is not None))
    data = training_queries(saved, graph, required=weights.rewrites) if needs_data else None
    sample = data and Part.of(TEST, data.without_labels())
    wheels_python = config.python if download_wheels else None
    before = measure(saved, graph, sample, quantize in ("awq", "gptq")) if sample and weights.rewrites else None

    manifest: dict[str, Any] = {
        **{key: value for key, value in saved.manifest.items() if key in ("rankstack", "numbers")},
        "submitted": graph.predictors[-1],
        "models": {name: len(saved.final_models(name)) for name in graph.predictors},
    }
    with writing_run(folder, manifest) as staging:
        wheels.write(staging / wheels.FOLDER, weights.extras, plugins, wheels_python, config.cuda)
        _copy_models(saved, graph.predictors, staging)
        manifest |= weights.write(staging, before.prompts if before else {})
        manifest["recipe"], code = with_own_code(manifest["recipe"])
        copy_files(code, staging)
        copy = SavedRun(staging, manifest, saved.trusted)
        after = measure(copy, copy.open({}), sample) if sample and before else None
        if sample and sample.data.shared:
            _save_catalogue_work(copy, sample)
        if data and save_probes:
            probes.write(copy, data)
        # The runtime that did the exporting is no part of the bundle.
        own = {"runtime": saved.recipe({}).values()["runtime"], "stages": distrusted(manifest["recipe"]["stages"])}
        manifest["recipe"] = without_local_paths(manifest["recipe"] | own)
        wipe_local_paths(staging)
        notebook = {
            "OVERRIDES": [f"{TRUST}=true"] if code else [],
            "VERIFY": (staging / probes.FOLDER).exists(),
            "PYTHON": wheels_python,
            "OWN_ENVIRONMENT": "vllm" in weights.extras,
        }
        kaggle.write(staging, names, graph.recipe.plugin, weights.attached, notebook)
        sizes = _sizes(staging)
    return Bundle(folder, sizes, drift(before, after) if before and after else {}, to_do)


def _check_target(saved: SavedRun, recipe: Recipe, folder: Path) -> None:
    if saved.is_bundle:
        raise UserError(f"{saved.folder} is a bundle already. Export the run that it was made from.")
    check_output(folder, BASE, probes.FOLDER, wheels.FOLDER, kaggle.NOTEBOOK_FOLDER, kaggle.DATASET_METADATA)
    if FOLDS in (replaced := own_files(folder)):
        raise UserError(f"{folder} holds a run, which a bundle would replace. Name another folder.")
    # An earlier bundle is replaced, unless the run has come to rely on it, as for a base model.
    name = recipe.plugin.submission_name
    inputs = [*saved.inputs(name), *inputs_of(recipe.values(), name)]
    inside = [path for path in inputs if is_within(path, folder)]
    if needed := first_among([folder / each for each in replaced], inside, name):
        raise UserError(f"{needed} is part of the input, which is never overwritten. Name another folder.")


def _copy_models(saved: SavedRun, stages: list[str], target: Path) -> None:
    wanted = (METRICS, CATALOGUE, "item_text/", *(f"models/{name}/" for name in stages))
    for place in wanted:  # or the bundle would give a damaged file a fresh checksum
        saved.verify(place.rstrip("/"))
    names = files_under(saved.folder).keys() & saved.manifest["files"]
    copy_files({name: saved.inside(name) for name in names if name.startswith(wanted)}, target)


def _save_catalogue_work(bundle: SavedRun, sample: Part) -> None:
    graph, one_query = bundle.open({}), Part.of(TEST, sample.data.select(sample.data.sample(1)))
    for name in graph.predictors:
        if (stage := graph.rankers.get(name)) and stage.backbone and not stage.inputs:
            say(f"{name}: encoding the catalogue")
            with Cache.temporary() as cache, Scoring(graph, cache, bundle) as scoring:
                data = scoring.inputs(name, one_query)(0).data
            for fitted in bundle.final_models(name):
                with error_context(f"stages.{name}"), graph.loaded(name, fitted.folder()) as model:
                    model.save_catalogue_work(data, fitted.folder())


def _sizes(bundle: Path) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for name, path in files_under(bundle).items():
        sizes[name.partition("/")[0] if "/" in name else "other"] += path.stat().st_size
    return dict(sizes.most_common())
