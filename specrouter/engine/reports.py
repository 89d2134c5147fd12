"""The engine's plan and profile, as the admin routes show them."""

from dataclasses import replace
from itertools import pairwise
from typing import Any, TypedDict

from specrouter.engine.request import Speculation
from specrouter.engine.scheduler import Scheduler
from specrouter.routing.cost import Costs
from specrouter.routing.latency import ROWS
from specrouter.routing.planner import Plan


class PlanReport(TypedDict):
    chain: list[str]
    lengths: list[int]
    predicted_ms_per_token: float
    predicted_speedup: float
    acceptance: list[float]  # Of each level by the next.


class ActiveReport(PlanReport):
    observed_ms_per_token: float | None
    reason: str


class Conditions(TypedDict):
    temperature: float
    requests: int
    context: int


class ChainReport(TypedDict):
    active: ActiveReport
    candidates: list[PlanReport]
    speculation: str  # What is in force.
    pin: Any  # What the operator has chosen, as the API writes it. A share of 0 overrides it.
    conditions: Conditions
    promise: str


class ModelReport(TypedDict):
    name: str
    backend: str
    device: str
    quantization: str
    ms_by_rows: dict[str, float]


class PairReport(TypedDict):
    drafter: str
    verifier: str
    temperature: float
    acceptance: float
    offers: float
    total_variation: float | None
    kl: float | None
    weight: float


class ProfileReport(TypedDict):
    machine: str
    models: list[ModelReport]
    pairs: list[PairReport]


def chain_report(scheduler: Scheduler) -> ChainReport:
    """Predictions are for the temperature and the load of the latest step."""
    profile, activity, policy = scheduler.profile, scheduler.activity, scheduler.policy
    pin = Speculation((profile.target,)) if policy.is_off else policy.pin
    band, load = activity.band, activity.load
    ranked = scheduler.assigner.planner.rank(band, load)
    alone = next(plan for plan in ranked if len(plan.chain) == 1)

    def describe(plan: Plan) -> PlanReport:
        pairs = pairwise(plan.chain)
        return {
            "chain": list(plan.chain),
            "lengths": list(plan.lengths),
            "predicted_ms_per_token": float(plan.ms_per_token),
            "predicted_speedup": float(alone.ms_per_token / plan.ms_per_token),
            "acceptance": [profile.agreement(*pair, band).acceptance.value for pair in pairs],
        }

    chain = pin.chain or activity.planned_chain() or ranked[0].chain
    active = scheduler.assigner.planner.predict(chain, pin.lengths, Costs(profile, band, load))
    predicted, observed = activity.ms_per_token(chain) or (None, None)
    if predicted and not pin.lengths:  # Its lengths and branches follow its confidences.
        active = replace(active, ms_per_token=predicted)
    if pin.chain:
        reason = policy.why_off or "pinned by the operator"
    elif chain == ranked[0].chain:
        reason = "it has the lowest predicted time per token"
    else:
        reason = "it was the best for the latest requests, given their own acceptance and catch-up"
    return {
        "active": {
            **describe(active),
            "observed_ms_per_token": observed,
            "reason": reason,
        },
        "candidates": [describe(plan) for plan in ranked],
        "speculation": "auto" if not pin.chain else "off" if pin.is_off else "pinned",
        "pin": policy.pin.spelt(),
        "conditions": {
            "temperature": band,
            "requests": load.requests,
            "context": round(load.context),
        },
        "promise": scheduler.pool.promise,
    }


def profile_report(scheduler: Scheduler) -> ProfileReport:
    profile, pool = scheduler.profile, scheduler.pool
    return {
        "machine": pool.machine,
        "models": [
            {
                "name": name,
                "backend": model.executor.backend,
                "device": model.executor.device,
                "quantization": model.placement.spec.quantization,
                "ms_by_rows": {str(rows): float(profile.pass_ms(name, rows)) for rows in ROWS},
            }
            for name, model in pool.models.items()
        ],
        "pairs": [
            {
                "drafter": drafter,
                "verifier": verifier,
                "temperature": band,
                "acceptance": pair.acceptance.value,
                "offers": pair.offers.value,
                "total_variation": pair.total_variation.value if pair.kl.weight else None,
                "kl": pair.kl.value if pair.kl.weight else None,
                "weight": pair.acceptance.weight,
            }
            for (drafter, verifier, band), pair in sorted(profile.pairs.items())
        ],
    }
