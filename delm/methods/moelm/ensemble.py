"""Cross-fitting MLMO-ELM: a member for each fold, for as many plans as gain."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from delm.fitting.selection import Judge, mixed
from delm.methods.moelm.members import Member, MemberTrainer
from delm.methods.moelm.plans import MemberPlan

# A longer run follows if the last plan lowered the validation loss by this share for each plan
# before it, up to the second figure. Enough of its gain in training must have carried over.
_LEAST_GAIN, _AMPLE_GAIN, _CARRIED_OVER = 0.04, 0.1, 0.4


@dataclass(frozen=True)
class Kind:
    """The members of one plan, and their out-of-fold scores for each fold."""

    plan: MemberPlan
    members: list[Member]
    by_fold: list[np.ndarray]

    @property
    def scores(self) -> np.ndarray:
        return np.concatenate(self.by_fold)


@dataclass(frozen=True)
class Ensemble:
    """Kinds of member, each with its weight."""

    kinds: list[Kind]
    weights: np.ndarray

    @classmethod
    def trained(
        cls, trainer: MemberTrainer, plans: Sequence[MemberPlan], n_members: int, mixes: bool
    ) -> "Ensemble":
        """Climb the ladder of plans. The best stays, and if it `mixes`, the second best."""
        kinds = _trained(trainer, plans[:2], n_members)
        if len(plans) == 1:
            return cls(kinds, np.ones(1))
        judge = Judge.of(trainer.data.folds, trainer.data.labelled)
        for plan in plans[2:]:
            if trainer.job.engine.watch.has_stopped or not _may_gain(trainer, judge, kinds):
                break
            kinds += _trained(trainer, [plan], n_members)
        best, *others = sorted(kinds, key=lambda kind: judge.mean_loss(kind.scores))
        # Two kinds of equal width are kept, so that the model's width hardly depends on y.
        kept = [
            best,
            *(each for each in others if mixes and trainer.can_join(best.plan, each.plan)),
        ]
        return cls(kept[:2], judge.best_mix([kind.scores for kind in kept[:2]]))

    @property
    def members(self) -> list[Member]:
        return [member for kind in self.kinds for member in kind.members]

    @property
    def member_weights(self) -> list[float]:
        pairs = zip(self.kinds, self.weights.tolist(), strict=True)
        return [weight / len(kind.members) for kind, weight in pairs for _ in kind.members]

    @property
    def scores(self) -> list[np.ndarray]:
        """Each fold's validation scores, from the members that did not see those rows."""
        by_fold = zip(*(kind.by_fold for kind in self.kinds), strict=True)
        return [mixed(scores, self.weights) for scores in by_fold]


def _trained(trainer: MemberTrainer, plans: Sequence[MemberPlan], n_members: int) -> list[Kind]:
    """Train the members of some plans side by side. They take the folds in turn."""
    n_folds, kinds = len(trainer.rows), []
    found = trainer.trained([(plan, i % n_folds) for plan in plans for i in range(n_members)])
    for index, plan in enumerate(plans):
        members = found[index * n_members : (index + 1) * n_members]
        by_fold = [np.mean([m.scores for m in members[k::n_folds]], axis=0) for k in range(n_folds)]
        kinds.append(Kind(plan, members, by_fold))
    return kinds


def _may_gain(trainer: MemberTrainer, judge: Judge, kinds: list[Kind]) -> bool:
    """Whether a longer run could pay: the last one gained, or has not yet begun to learn."""
    before, last = (judge.mean_loss(kind.scores) for kind in kinds[-2:])
    trained_before, trained = (
        np.mean([each.training_loss for each in kind.members]) for kind in kinds[-2:]
    )
    constant = judge.mean_loss(np.broadcast_to(trainer.constant, judge.T.shape))
    if len(kinds) < 4 and kinds[-1].plan.n_rows < 2 * trainer.data.n_distinct:
        return last > 1.5 * trainer.least_loss  # it has hardly seen the rows, so cannot overfit
    if min(last, trained) > (1 - _LEAST_GAIN / 2) * constant > 0:
        return len(kinds) < 3  # only one more run, since pure noise looks the same
    if not 1.5 * trainer.least_loss < last < before < np.inf:
        return False
    wanted = min(_LEAST_GAIN * (len(kinds) - 1), _AMPLE_GAIN)
    return bool(1 - last / before > max(wanted, _CARRIED_OVER * (1 - trained / trained_before)))
