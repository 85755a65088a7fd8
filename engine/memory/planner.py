"""Settles the `auto` keys of `train`: the fastest values that fit, and exact ones before lossy ones."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...utils.config.schema import NO_SAVINGS, Train
from ...utils.errors import UserError
from .budget import Budget
from .estimate import Estimate, Estimator
from .options import Options

log = logging.getLogger(__name__)

DOUBT = 1.25  # a job that names no limit is tried up to this multiple of what there is


class MemoryPlan(NamedTuple):
    train: Train  # without any `auto`
    budget: Budget
    estimate: Estimate | None = None  # none is made for a job that is plainly small
    caveats: tuple[str, ...] = ()  # of the estimate
    advice: str = ""  # for when it does not fit
    sequence: int = 1  # the ranks that split each clip

    @property
    def excess(self) -> float:
        return self.budget.excess(*self.estimate.totals) if self.estimate else 0

    @property
    def is_hopeless(self) -> bool:
        return self.excess > (1 if self.budget.is_named else DOUBT)

    def savings(self) -> str:
        """As overrides."""
        chosen = {key: value for key, off in NO_SAVINGS.items() if (value := vars(self.train)[key]) != off}
        split = [f"parallel.sequence={self.sequence}"] * (self.sequence > 1)
        return " ".join([*split, *(f"train.{key}={str(value).lower()}" for key, value in chosen.items())])

    def describe(self) -> str:
        """For the log. Nothing, of a small job without savings."""
        sentences = [f"Saving memory with {self.savings()}"] * bool(self.savings())
        if self.estimate:
            (device, host), has = self.estimate.totals, self.budget.device
            caveats = f" ({', '.join(self.caveats)})" * bool(self.caveats)
            on_host = f", and {amount(host)} on the host" * bool(host)
            sentences += [f"A rank's estimated peak is {amount(device)} of {amount(has)}{on_host}{caveats}"]
        return ". ".join(sentences)

    def shortfall(self) -> str:
        """What does not fit."""
        assert self.estimate is not None
        (device, host), budget = self.estimate.totals, self.budget
        if budget.excess(device, 0) >= budget.excess(0, host):
            rows, has, place = (
                self.estimate.device,
                budget.device,
                "the device" if budget.on_cuda else "the machine",
            )
            place = "train.memory_gb" if budget.is_named else place
        else:
            rows, has, place = self.estimate.host, budget.host, "the host"
        largest = sorted(rows.items(), key=lambda row: -row[1])[:3]
        shares = ", ".join(f"{amount(size)} of {name}" for name, size in largest)
        return (
            f"needs about {amount(sum(rows.values()))} for each rank ({shares}), "
            f"and {place} leaves {amount(budget.usable(has))} of {amount(has)}"
        )

    def require_fit(self, job: str, advice: str = "") -> None:
        if self.is_hopeless:
            raise UserError(f"{job} {self.shortfall()}. {advice or self.advice}")
        if self.excess > 1:
            log.warning(
                "By an estimate, %s %s. It is tried all the same", job[0].lower() + job[1:], self.shortfall()
            )


def amount(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 0.9995e9 else f"{size / 1e6:.3g} MB"


def plan_memory(train: Train, estimator: Estimator, budget: Budget, options: Options) -> MemoryPlan:
    """If nothing fits, the nearest miss, with no saving that does not bring it nearer."""
    fastest = {key: values[0] for key, values in options.harmful.items()}
    is_small = not budget.is_named and budget.excess(estimator.bound(), 0) < 0.5
    if is_small and (chosen := next(_completions(train, fastest, options, estimator), None)):
        return MemoryPlan(chosen, budget)
    if not (chosen := _search(train, estimator, budget, options)):
        leanest = {key: values[-1] for key, values in options.harmful.items()}
        candidates = _completions(train, leanest, options, estimator)
        excess = min(budget.excess(*estimator.estimate(candidate).totals) for candidate in candidates)
        chosen = _search(train, estimator, budget.times(1.001 * excess), options)
        assert chosen is not None
    return MemoryPlan(chosen, budget, estimator.estimate(chosen), tuple(estimator.caveats))


def _search(train: Train, estimator: Estimator, budget: Budget, options: Options) -> Train | None:
    """Each key in turn, the most harmful first, takes the best value that the later ones can make up for."""

    def fitted(settings: Mapping[str, Any]) -> Train | None:
        for candidate in _completions(train, settings, options, estimator):
            estimates = (estimator.estimate(candidate, traced) for traced in (False, True))
            if all(budget.excess(*estimate.totals) <= 1 for estimate in estimates):
                return candidate
        return None

    if found := fitted({key: values[0] for key, values in options.harmful.items()}):
        return found
    settings = {key: values[-1] for key, values in options.harmful.items()}
    for key, values in options.harmful.items():
        if not (found := next(filter(None, (fitted(settings | {key: value}) for value in values)), None)):
            return None
        settings[key] = vars(found)[key]
    return found


def _completions(
    train: Train, settings: Mapping[str, Any], options: Options, estimator: Estimator
) -> Iterator[Train]:
    """With each amount of offloading that they allow, the least first."""
    for values in itertools.product(*options.hidden.values()):
        candidate = train.model_copy(update={**settings, **dict(zip(options.hidden, values, strict=True))})
        offloads = candidate.offload_blocks or candidate.offload_activations
        if not (offloads and estimator.has_backward) or candidate.activation_checkpointing == "full":
            yield candidate
