"""A recipe's hours and its bundle's size, with no weights and no GPU."""

from dataclasses import dataclass

from rankstack.core.errors import UserError
from rankstack.pipeline import dry_run
from rankstack.pipeline.size_estimates import bundle_bytes
from rankstack.pipeline.stand_ins import StandIns
from rankstack.pipeline.time_estimates import Seconds, estimate_seconds


@dataclass(frozen=True)
class Estimate:
    test_queries: int
    counts: dict[str, dry_run.Counted]  # by stage
    seconds: dict[str, Seconds]
    uncounted: dict[str, str]  # stages with a model, and why
    bundle_bytes: float
    quantised_bundle_bytes: float

    @property
    def run_seconds(self) -> float:
        return sum(each.training + each.scoring for each in self.seconds.values())

    @property
    def test_seconds(self) -> float:
        return sum(each.test for each in self.seconds.values())


def estimate(stand_ins: StandIns, test_queries: int) -> Estimate:
    """Of the stages that have a local backbone, or that train a network. Others are quick, or wait for a server."""
    graph, counts, uncounted = stand_ins.graph, {}, {}
    for name in graph.order:
        stage = graph.stages[name]
        if stage.backbone and not stage.backbone.is_pinned:
            uncounted[name] = "its model's config isn't at hand."
        elif stage.backbone or stage.train_config:
            try:
                counts[name] = dry_run.count(name, stand_ins)
            except UserError as problem:
                uncounted[name] = str(problem)
            except Exception as error:  # a plugin may reach into layers that a dry run doesn't have
                uncounted[name] = f"it doesn't run without its weights ({type(error).__name__}: {error})."
    seconds = {name: estimate_seconds(name, counted, stand_ins, test_queries) for name, counted in counts.items()}
    plain, quantised = (bundle_bytes(counts, stand_ins, in_4_bits) for in_4_bits in (False, True))
    return Estimate(test_queries, counts, seconds, uncounted, plain, quantised)
