"""MLMO-ELM's ensemble: a member for each fold, trained with longer plans while they help."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from delm.fitting.selection import ValidationSet, mixed
from delm.methods.moelm.members import Member, MemberTrainer
from delm.methods.moelm.plans import MemberPlan

# A longer plan follows if the last lowered the validation loss by `_LEAST_GAIN` for each plan
# before it, up to `_AMPLE_GAIN`, and by `_CARRIED_OVER` times its gain in training loss.
_LEAST_GAIN, _AMPLE_GAIN, _CARRIED_OVER = 0.04, 0.1, 0.4


@dataclass(frozen=True)
class PlanResult:
    """The members trained with one plan, and their out-of-fold scores for each fold."""

    plan: MemberPlan
    members: list[Member]
    by_fold: list[np.ndarray]

    @property
    def scores(self) -> np.ndarray:
        return np.concatenate(self.by_fold)


@dataclass(frozen=True)
class Ensemble:
    """The members of the best one or two plans, with a mixing weight for each plan."""

    results: list[PlanResult]
    weights: np.ndarray

    @classmethod
    def trained(
        cls, trainer: MemberTrainer, plans: Sequence[MemberPlan], n_members: int, mixes: bool
    ) -> "Ensemble":
        """Train ever longer plans while they help. Keep the best, or the best two if `mixes`."""
        results = _train_plans(trainer, plans[:2], n_members)
        if len(plans) == 1:
            return cls(results, np.ones(1))
        validation = ValidationSet.of(trainer.data.folds, trainer.data.labelled)
        for plan in plans[2:]:
            if trainer.job.engine.watch.has_stopped or not _longer_plan_may_help(
                trainer, validation, results
            ):
                break
            results += _train_plans(trainer, [plan], n_members)
        best, *others = sorted(results, key=lambda result: validation.mean_loss(result.scores))
        # Only plans of equal top width are mixed, so that the model's width hardly depends on y.
        kept = [
            best,
            *(each for each in others if mixes and trainer.can_join(best.plan, each.plan)),
        ]
        return cls(kept[:2], validation.best_mix([result.scores for result in kept[:2]]))

    @property
    def members(self) -> list[Member]:
        return [member for result in self.results for member in result.members]

    @property
    def member_weights(self) -> list[float]:
        pairs = zip(self.results, self.weights.tolist(), strict=True)
        return [weight / len(result.members) for result, weight in pairs for _ in result.members]

    @property
    def scores(self) -> list[np.ndarray]:
        """The ensemble's out-of-fold scores, as one array for each fold's validation rows."""
        by_fold = zip(*(result.by_fold for result in self.results), strict=True)
        return [mixed(scores, self.weights) for scores in by_fold]


def _train_plans(
    trainer: MemberTrainer, plans: Sequence[MemberPlan], n_members: int
) -> list[PlanResult]:
    """Train `n_members` members for each plan in parallel, assigning them to the folds in turn."""
    n_folds, results = len(trainer.rows), []
    found = trainer.trained([(plan, i % n_folds) for plan in plans for i in range(n_members)])
    for index, plan in enumerate(plans):
        members = found[index * n_members : (index + 1) * n_members]
        by_fold = [np.mean([m.scores for m in members[k::n_folds]], axis=0) for k in range(n_folds)]
        results.append(PlanResult(plan, members, by_fold))
    return results


def _longer_plan_may_help(
    trainer: MemberTrainer, validation: ValidationSet, results: list[PlanResult]
) -> bool:
    """Return whether to try a longer plan: the last one improved, or had not begun to learn."""
    before, last = (validation.mean_loss(result.scores) for result in results[-2:])
    trained_before, trained = (
        np.mean([each.training_loss for each in result.members]) for result in results[-2:]
    )
    constant = validation.mean_loss(np.broadcast_to(trainer.constant, validation.T.shape))
    if len(results) < 4 and results[-1].plan.n_rows < 2 * trainer.data.n_distinct:
        return last > 1.5 * trainer.least_loss  # it has hardly seen the rows, so cannot overfit
    if min(last, trained) > (1 - _LEAST_GAIN / 2) * constant > 0:
        return len(results) < 3  # it may be slow to start, or be pure noise: try once more
    if not 1.5 * trainer.least_loss < last < before < np.inf:
        return False
    wanted = min(_LEAST_GAIN * (len(results) - 1), _AMPLE_GAIN)
    return bool(1 - last / before > max(wanted, _CARRIED_OVER * (1 - trained / trained_before)))
