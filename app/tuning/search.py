"""Searches a recipe's settings with Optuna, and keeps only the changes that the data supports."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState

from rankstack.core.arrays import Array
from rankstack.core.files import digest
from rankstack.core.progress import say
from rankstack.core.significance import Gain, significant_gains
from rankstack.distributed.child import OutOfTimeError
from rankstack.recipes.search_space import Choices, Range
from rankstack.tuning.trials import Changes, Trial, Trials

PRUNING_SHARE = 0.25  # of the training groups, that a trial first trains on
PROMOTED_ONE_IN = 3
RANDOM_TRIALS = 5
MOST_REPEATS = 30  # proposals in a row that were tried before, after which the space counts as exhausted
MOST_RESERVED = 1 / 3  # of the budget, for what follows the search


@dataclass
class Search:
    trials: Trials
    space: Mapping[str, Choices]
    seed: int
    history: list[dict[str, Any]] = field(default_factory=list)  # a row for each set of changes that was proposed
    finished: list[tuple[Changes, Trial]] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # changes that there was no time to test one by one

    def run(self, trials_after: int = 0) -> tuple[Changes, Trial]:
        """The changes to make, and their trial. Time is left for about `trials_after` more."""
        with suppress(OutOfTimeError):
            self._explore(trials_after)
        winner = self._winner()
        return self._simplest(*winner) if winner else ({}, self.trials.baseline)

    def _winner(self) -> tuple[Changes, Trial] | None:
        if not self.finished:
            return None
        is_better = significant_gains(*self._paired([trial for _, trial in self.finished], self.trials.baseline))
        return max(compress(self.finished, is_better), key=lambda each: self.value(each[1]), default=None)

    def _reserve(self, trials_after: int) -> float:
        """The seconds to leave. Only a winner's changes need trials of their own."""
        longest = max([self.trials.baseline.seconds, *(trial.seconds for _, trial in self.finished)])
        count = trials_after + (len(self.space) if self._winner() else 0)
        return min(count * longest, MOST_RESERVED * self.trials.budget)

    def _explore(self, trials_after: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=self.seed),
            pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=PROMOTED_ONE_IN),
        )
        told: dict[str, tuple[float | None, TrialState]] = {}
        repeats = 0
        while repeats < MOST_REPEATS:
            proposal = study.ask()
            changes = {key: _suggest(proposal, key, choices) for key, choices in self.space.items()}
            repeats = repeats + 1 if (key := digest(changes)) in told else 0
            if not repeats:
                told[key] = self._try(proposal, changes, self._reserve(trials_after))
            study.tell(proposal, *told[key])

    def _try(self, proposal: optuna.Trial, changes: Changes, reserve: float) -> tuple[float | None, TrialState]:
        first = self.trials.run({**changes, "split.train_share": PRUNING_SHARE}, reserve)
        if first.values:  # else it may only have had too few rows
            proposal.report(self.value(first), step=1)
            if proposal.should_prune():
                self._log("pruned", changes, first)
                return None, TrialState.PRUNED
        trial = self.trials.run(changes, reserve)
        self._log("failed" if trial.failure else "finished", changes, trial)
        if trial.failure:
            return None, TrialState.PRUNED  # which, unlike a failure, steers the sampler away
        self.finished.append((changes, trial))
        return self.value(trial), TrialState.COMPLETE

    def _simplest(self, changes: Changes, best: Trial) -> tuple[Changes, Trial]:
        """Take back each change in turn, unless the result is significantly worse than the best trial."""
        current = best
        for key in list(changes):
            others = {name: value for name, value in changes.items() if name != key}
            try:
                without = self.trials.run(others)
            except OutOfTimeError:
                self.unchecked.append(key)
                continue
            if without.values:
                (loss,), weights, groups = self._paired([best], without)
                if not Gain.of(loss, weights, groups).is_significant:
                    changes, current = others, without
        return changes, current

    def value(self, trial: Trial) -> float:
        return self.trials.mean(trial, self.trials.units["chooses"].to_numpy())

    def _paired(self, trials: list[Trial], other: Trial) -> tuple[Array, Array, Array]:
        """On the rows that choose: each trial's gains over the other, and their weights and groups."""
        units = self.trials.units
        rows, gains = units["chooses"].to_numpy(), np.array([each.values for each in trials]) - np.array(other.values)
        return gains[:, rows], units["weight"].to_numpy(float)[rows], units["group"].to_numpy()[rows]

    def _log(self, state: str, changes: Changes, trial: Trial) -> None:
        value, number = self.value(trial) if trial.values else None, len(self.history) + 1
        self.history.append({"trial": number, "state": state, "value": value, **changes, "failure": trial.failure})
        say(f"trial {number} {state}: {trial.failure or f'{value:.4f}'}")


def _suggest(proposal: optuna.Trial, key: str, choices: Choices) -> Any:
    if not isinstance(choices, Range):  # by number, since Optuna takes no lists or mappings as choices
        return choices[proposal.suggest_categorical(key, range(len(choices)))]
    if isinstance(choices.low, int) and isinstance(choices.high, int):
        return proposal.suggest_int(key, choices.low, choices.high, log=choices.log)
    rounded = float(f"{proposal.suggest_float(key, choices.low, choices.high, log=choices.log):.2g}")
    return min(max(rounded, choices.low), choices.high)
