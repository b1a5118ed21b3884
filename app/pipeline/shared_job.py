"""A neural model's job, kept in its work folder. Every process that trains maps the same rows from there."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rankstack.backbones.runtime import Runtime
from rankstack.core.files import read_json, write_json
from rankstack.core.mapped import read_mapped, write_mapped
from rankstack.stages.base import BaseStage, Job

SHARED = "shared"
DESCRIPTION, TRAINING, VALIDATION, NEW_QUERIES = "job.json", "training", "validation", "new_queries.npy"


def share_job(job: Job, stage: BaseStage[Any]) -> None:
    folder = job.work / SHARED
    shutil.rmtree(folder, ignore_errors=True)  # an interrupted try's
    write_mapped(lambda: map(stage.trimmed, job.shards()), folder / TRAINING)
    if validation := job.validation:
        write_mapped(lambda: iter([validation]), folder / VALIDATION)
    described = {name: getattr(job, name) for name in ("title", "size", "trial_share", "seed")}
    write_json(folder / DESCRIPTION, described | {"start": job.start and str(job.start.absolute())})
    if job.new_queries is not None:
        np.save(folder / NEW_QUERIES, job.new_queries)


def shared_job(work: Path, runtime: Runtime, probe: Callable[[float], None] | None = None) -> Job:
    folder = work / SHARED
    described = read_json(folder / DESCRIPTION)
    start = described.pop("start")
    return Job(
        **described,
        shards=lambda: iter([read_mapped(folder / TRAINING)]),
        validation=read_mapped(folder / VALIDATION) if (folder / VALIDATION).exists() else None,
        start=start and Path(start),
        runtime=runtime,
        work=work,
        probe=probe,
        new_queries=np.load(folder / NEW_QUERIES) if (folder / NEW_QUERIES).exists() else None,
    )
