"""Chooses which requests of a batch draft with models, and each one's chain and lengths."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product, repeat
from typing import NamedTuple

import networkx as nx
import numpy as np

from specrouter.names import Chain
from specrouter.routing.cost import MAX_LENGTH, Costs, Load
from specrouter.routing.gain import CONFIDENCE_LEAD, Candidates, Situation, Terms, terms_of
from specrouter.routing.latency import Numbers
from specrouter.routing.lengths import ConfidencePolicy, batch_cap, dsde_length
from specrouter.routing.profile import Profile

__all__ = ["Plan", "Planner", "Situation"]

_DEEPEST = 5  # Levels in a chain that the planner proposes by itself.
_FRESH_MS = 2000  # Drafting costs are worked out again after this much model time.
_GROWTH_ROWS = 3  # The usual branches in a pass that grows a tree.
_REST = 7  # Rounds in which a batch of the same size is not asked again, once nobody would gain.
_MOST_COUNTS = 16  # In a larger batch, the numbers of drafting requests tried are evenly spaced.


@dataclass(frozen=True)
class Plan:
    chain: Chain
    lengths: tuple[int, ...] = ()
    ms_per_token: float = 0.0  # From `predict`, the plan's. From `plan`, a token's worth in gains.
    policy: ConfidencePolicy | None = None  # With one, the lengths are only upper bounds.

    def at_most(self, length: int) -> "Plan":
        if not self.lengths or self.lengths[-1] <= length:
            return self
        return replace(self, lengths=(*self.lengths[:-1], length))


class _Share(NamedTuple):
    """A request's share of the target's pass, by length, when a number of requests draft."""

    drafting: int
    verify_ms: Numbers
    usual_ms: Numbers  # The same, were there no prompt rows in the pass.


class Planner:
    def __init__(
        self,
        profile: Profile,
        policy: str = "confidence",
        cap: bool = True,
        branches: bool = True,
        lookups: Sequence[str] = (),
        heads: Collection[str] = (),
    ) -> None:
        """`lookups` are the drafters without weights that may start any chain. `heads` have
        weights, but verify nothing."""
        self.profile = profile
        self.policy = policy
        self.cap = cap
        self.branches = branches
        self._lookups = lookups
        self._growers = profile.latencies.keys() - heads
        graph: nx.DiGraph[str] = nx.DiGraph(combinations(profile.latencies, 2))
        graph.add_edges_from(product(lookups, profile.latencies))
        graph.remove_edges_from(list(graph.in_edges(heads)))
        chains = [
            tuple(path)
            for drafter in (*lookups, *profile.latencies)
            if drafter != profile.target
            for path in nx.all_simple_paths(graph, drafter, profile.target, _DEEPEST - 1)
        ]
        self.chains: list[Chain] = sorted(chains, key=len)  # So that the shorter wins a tie.
        self._of_models = {chain: {*chain[:-1]} for chain in self.chains if self._drafts(chain)}
        self._costs: dict[tuple[float, Load, int | tuple[int, ...]], Costs] = {}
        self._costed_at = profile.observed_ms
        self._resting: Iterator[int] = iter(())  # The batch's size, for each round of a rest.

    def rank(self, band: float, load: Load) -> list[Plan]:
        """Every chain at its best lengths, the target alone included, cheapest first."""
        costs = Costs(self.profile, band, load)
        plans = (
            self.predict(chain, None, costs) for chain in [(self.profile.target,), *self.chains]
        )
        return sorted(plans, key=lambda plan: plan.ms_per_token)

    @staticmethod
    def predict(chain: Chain, lengths: tuple[int, ...] | None, costs: Costs) -> Plan:
        """A chain at these lengths, or else at its best."""
        if len(chain) == 1:
            return Plan(chain, (), float(costs.pass_ms(chain[0])[0]))
        if lengths:
            return Plan(chain, lengths, costs.ms_per_token(chain, lengths[:-1])[0, lengths[-1]])
        ms = costs.ms_per_token(chain)[:, 1:]
        way, k = divmod(int(ms.argmin()), MAX_LENGTH)
        return Plan(chain, (*costs.drafting(chain[:-1]).inner_lengths[way], k + 1), ms[way, k])

    def plan(self, situations: Sequence[Situation], load: Load) -> list[Plan]:
        """The next step of each request in a batch."""
        if not any(s.lags or s.offers or len(s.chain or ()) > 1 for s in situations):
            return [Plan((self.profile.target,))] * len(situations)
        equal = larger = self._share(load, load.requests)
        drafting = self._allocate(situations, load, equal.usual_ms[0])
        if 0 < len(drafting) < len(situations):
            larger = self._share(load, _scaled(len(drafting), situations, load))
        plans = [
            self._choose(situation, i in drafting, load, larger if i in drafting else equal)
            for i, situation in enumerate(situations)
        ]
        # So far, a copy has been priced as if every request copied as much.
        copying = [i for i, plan in enumerate(plans) if plan.lengths and i not in drafting]
        if 0 < len(copying) < len(situations):
            drafted = sum(plans[i].lengths[-1] for i in drafting if plans[i].lengths)
            fuller = load._replace(other_rows=load.other_rows + drafted)
            own = self._share(fuller, _scaled(len(copying), situations, load))
            for i in copying:
                plans[i] = self._choose(situations[i], False, load, own)
        return self._capped(situations, plans)

    def _allocate(self, situations: Sequence[Situation], load: Load, token_ms: float) -> set[int]:
        """The requests that may draft with models. Undrafted, a token takes `token_ms`.

        The fewer draft, the more free rows each has, and the more of the drafters' passes it bears.
        For each number, those who would gain the most are taken. The greatest total wins.
        """
        pinned = {i for i, s in enumerate(situations) if s.chain and self._drafts(s.chain)}
        free = [i for i, s in enumerate(situations) if s.lags and not s.chain]
        if len(situations) == 1 or not free:
            return {*pinned, *free}
        if next(self._resting, None) == load.requests:
            return pinned

        counts = np.linspace(1, len(free), min(len(free), _MOST_COUNTS), dtype=int).tolist()
        drafting = tuple(_scaled(len(pinned) + count, situations, load) for count in counts)
        gains = self._gains_by_count([situations[i] for i in free], load, drafting, token_ms)
        ranks = np.argsort(-gains, kind="stable")
        groups = [ranks[row, :count] for row, count in enumerate(counts)]
        members = [gains[row, group] for row, group in enumerate(groups)]
        # One who would lose does not draft, and so would not bear its part of the drafters' passes.
        totals = [each.sum() if each.min() > 0 else 0 for each in members]
        none_gains = max(totals) <= 0
        self._resting = repeat(load.requests, _REST if none_gains else 0)
        if none_gains:
            return pinned
        return pinned | {free[column] for column in groups[np.argmax(totals)]}

    def _gains_by_count(
        self,
        situations: Sequence[Situation],
        load: Load,
        drafting: tuple[int, ...],
        token_ms: float,
    ) -> Numbers:
        """[number drafting][request]: what it gains with the best single model, at its best length.

        Longer chains are left out, to save time: they seldom pay where none of their models does.
        """
        *models, target = self.profile.latencies
        chains = tuple((model, target) for model in models)
        plans = Candidates([terms_of(self.profile, s, chains, load) for s in situations])
        draft_ms = self._drafting_costs(0, load, drafting).draft_ms(chains)
        verify_ms = Costs(self.profile, 0, load, drafting).pass_ms(target)
        added_ms = verify_ms - verify_ms[:, :1]  # Any prompt rows are paid for either way.
        step_ms = token_ms + draft_ms + added_ms[:, None]  # [number drafting][chain][k]
        step_ms[..., 0] = np.inf  # A length of 0 is no draft.
        return np.asarray(plans.gain(token_ms, step_ms[:, None]).max(axis=(2, 3)))

    def _chains_for(self, situation: Situation, models: bool) -> tuple[Chain, ...]:
        """The pinned chain, or else the target alone and then every chain that it can use."""
        if situation.chain:
            return (situation.chain,)
        target, usable = self.profile.target, {*self._lookups, *situation.lags}
        return (
            (target,),
            *(chain for chain, levels in self._of_models.items() if models and levels <= usable),
            *((lookup, target) for lookup, offer in situation.offers.items() if offer),
        )

    def _choose(self, situation: Situation, models: bool, load: Load, share: _Share) -> Plan:
        """The plan with the greatest gain. With `models` to draft, a token is worth only the time
        that the best chain of them takes for one in the long run."""
        chains = self._chains_for(situation, models)
        if chains == ((self.profile.target,),):
            return Plan(chains[0])
        if situation.chain and situation.lengths:
            return Plan(situation.chain, situation.lengths)
        costs = self._drafting_costs(situation.band, load, share.drafting)
        draft_ms = costs.draft_ms(chains)
        if models:
            terms = terms_of(self.profile, situation, chains, load)
            plans = Candidates(terms, CONFIDENCE_LEAD if self.policy == "confidence" else 1)
            token_ms = plans.least_ms_per_token(draft_ms + share.usual_ms)
        else:
            plans, token_ms = Candidates([Terms()] * len(chains)), share.usual_ms[0]
        for lookup, chances in self._offers(situation).items():
            copying = [chain[-2:-1] == (lookup,) for chain in chains]
            plans.expect(copying, chances, in_text=lookup in self._lookups)

        gains = plans.gain(token_ms, draft_ms + share.verify_ms)
        if situation.chain:
            gains[:, 0] = -np.inf
        else:  # The target alone has the length 0, and only it has.
            gains[0, 1:] = gains[1:, 0] = -np.inf
        row, length = divmod(int(gains.argmax()), MAX_LENGTH + 1)
        chain = chains[row]
        if not self._drafts(chain):
            return Plan(chain, (length,) if length else (), token_ms)

        situation.history.chain = chain
        if self.policy == "dsde":
            length = dsde_length(list(situation.history.kl))
        ways = costs.drafting(chain[:-1])
        inner = ways.inner_lengths[int(ways.ms[:, length].argmin())]
        if self.policy != "confidence":
            return Plan(chain, (*inner, length), token_ms)
        policy = replace(
            self._confidence_policy(chain, (*inner, length), token_ms, costs, situation.band),
            acceptance=terms[row].acceptance,
            verify_ms=share.verify_ms,
        )
        bounds = (2 * usual + 1 for usual in inner)  # The policy may go past a usual length.
        return Plan(chain, (*bounds, length), token_ms, policy)

    def _offers(self, situation: Situation) -> dict[str, list[float]]:
        """For each lookup that has tokens to propose now, their chances."""
        offers, history = {}, situation.history
        for lookup, confidences in situation.offers.items():
            if confidences and (not situation.chain or situation.chain[0] == lookup):
                pair = self.profile.agreement(lookup, self.profile.target, situation.band)
                offers[lookup] = [history.adjusted(lookup, pair.chance(c)) for c in confidences]
        return offers

    def _capped(self, situations: Sequence[Situation], plans: list[Plan]) -> list[Plan]:
        """Holds the models' drafts to the batch's cap, and all drafts to the tokens that remain.

        A plan with a policy may draft up to the cap, even if its own length was shorter.
        """
        free = [
            i for i, s in enumerate(situations) if not s.lengths and self._drafts(plans[i].chain)
        ]
        cap = MAX_LENGTH
        if self.cap and len(free) > 1:
            cap = batch_cap([plans[i].lengths[-1] for i in free])
        for i in free:
            if plans[i].policy:
                plans[i] = replace(plans[i], lengths=(*plans[i].lengths[:-1], MAX_LENGTH))
            plans[i] = plans[i].at_most(cap)
        return [plan.at_most(s.remaining - 1) for plan, s in zip(plans, situations, strict=True)]

    def _confidence_policy(
        self, chain: Chain, lengths: tuple[int, ...], token_ms: float, costs: Costs, band: float
    ) -> ConfidencePolicy:
        """For what the chain's last level verifies. A token costs it `token_ms` on average."""
        *_, drafter, verifier = chain
        pair, usual = self.profile.agreement(drafter, verifier, band), lengths[-1]
        whole_ms = costs.drafting(chain[:-1]).ms[:, usual].min()
        draft_ms = max(0, whole_ms - self.profile.beginning_ms(drafter)) / usual
        alpha, verify_ms = pair.acceptance.value, costs.pass_ms(verifier)
        policy = ConfidencePolicy(pair, alpha, token_ms, draft_ms, verify_ms, self.branches)
        if drafter in self._growers:
            policy = replace(policy, growth_ms=costs.pass_ms(drafter)[_GROWTH_ROWS])
        if inner := lengths[:-1]:
            policy = replace(
                policy, below=self._confidence_policy(chain[:-1], inner, draft_ms, costs, band)
            )
        return policy

    def _share(self, load: Load, drafting: int) -> _Share:
        def verify_ms(load: Load) -> Numbers:
            return Costs(self.profile, 0, load, drafting).pass_ms(self.profile.target)

        usual_ms = verify_ms(load._replace(other_rows=0))
        return _Share(drafting, verify_ms(load) if load.other_rows else usual_ms, usual_ms)

    def _drafting_costs(self, band: float, load: Load, drafting: int | tuple[int, ...]) -> Costs:
        """They are dear to work out, so they are kept for a while, and for nearby contexts."""
        if self.profile.observed_ms - self._costed_at > _FRESH_MS:
            self._costs, self._costed_at = {}, self.profile.observed_ms
        key = band, load.rounded(), drafting
        if key not in self._costs:
            self._costs[key] = Costs(self.profile, *key)
        return self._costs[key]

    def _drafts(self, chain: Chain) -> bool:
        """Whether a model, rather than a lookup or nothing, proposes to the target."""
        return len(chain) > 1 and self.profile.is_model(chain[-2])


def _scaled(drafting: int, situations: Sequence[Situation], load: Load) -> int:
    """The load includes requests that are still reading prompts. As many of those will draft."""
    return max(1, drafting * load.requests // len(situations))
