"""Chooses the chain and lengths with the lowest predicted time per token."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, product

import networkx as nx
import numpy as np

from specrouter.names import Chain
from specrouter.routing.cost import CATCH_UP_REACH, MAX_LENGTH, Costs, Load, tokens_per_step
from specrouter.routing.history import MODELS, History
from specrouter.routing.latency import ROWS, Numbers
from specrouter.routing.lengths import ConfidencePace, batch_cap, dsde_length
from specrouter.routing.profile import Profile

_DEEPEST = 5  # Levels in a chain that the planner proposes by itself.
_FRESH_MS = 2000  # Drafting costs are worked out again after this much model time.
_SWITCH_MARGIN = 0.03  # What another chain of models must save before a request moves to it.
_USUAL_LAG = 2  # After a step whose every token was accepted.
_GROWTH_ROWS = 3  # The usual branches in a pass that grows a tree.
_HORIZON = 64  # A request is expected to make this many tokens more than it has made so far.


@dataclass(frozen=True)
class Plan:
    chain: Chain
    lengths: tuple[int, ...] = ()
    ms_per_token: float = 0.0
    pace: ConfidencePace | None = None  # With one, the lengths are only upper bounds.

    def at_most(self, length: int) -> "Plan":
        if not self.lengths or self.lengths[-1] <= length:
            return self
        return replace(self, lengths=(*self.lengths[:-1], length))


@dataclass
class Situation:
    """One request, about to take a step."""

    band: float = 0.0
    history: History = field(default_factory=History)
    produced: int = 0
    remaining: int = 1024
    # For each drafter model that the request can use, the rows it must compute to catch up.
    lags: Mapping[str, int] = field(default_factory=dict)
    # For each lookup, the confidences of what it would propose now.
    offers: Mapping[str, list[float]] = field(default_factory=dict)
    chain: Chain | None = None  # Pinned, with or without its lengths.
    lengths: tuple[int, ...] | None = None

    @property
    def horizon(self) -> int:
        """The tokens over which a catch-up is spread."""
        return min(self.remaining, self.produced + _HORIZON)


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
        self._of_models = tuple(filter(self._drafts, self.chains))
        self._costs: dict[tuple[float, Load], Costs] = {}
        self._costed_at = profile.observed_ms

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
        plans: dict[int, Plan] = {}
        hopeful, sized = self._who_drafts(situations, load)
        while hopeful:
            times = self._verify_ms(sized)
            plans = {
                i: self._choose(situations[i], tops, sized, *times) for i, tops in hopeful.items()
            }
            plans = {
                i: plan
                for i, plan in plans.items()
                if len(hopeful) == 1 or self._drafts(plan.chain)
            }
            if len(plans) == len(hopeful):
                break
            # Fewer share the drafters' passes than were reckoned with.
            hopeful, sized = {i: hopeful[i] for i in plans}, _with(load, len(plans), situations)
        if others := [i for i in range(len(situations)) if i not in plans]:
            times = self._verify_ms(load)
            plans |= {i: self._choose(situations[i], (), load, *times) for i in others}

        free = [
            i for i, s in enumerate(situations) if not s.lengths and self._drafts(plans[i].chain)
        ]
        cap = MAX_LENGTH
        if self.cap and len(free) > 1:
            cap = batch_cap([plans[i].lengths[-1] for i in free])
        for i in free:
            if plans[i].pace:
                plans[i] = replace(plans[i], lengths=(*plans[i].lengths[:-1], MAX_LENGTH))
            plans[i] = plans[i].at_most(cap)
        return [plans[i].at_most(s.remaining - 1) for i, s in enumerate(situations)]

    def _who_drafts(
        self, situations: Sequence[Situation], load: Load
    ) -> tuple[dict[int, list[str]], Load]:
        """The requests that should draft with models, each with the models that might pay at the
        top of its chain, and the load that they make.

        With fewer, each has more of the free rows but bears more of the drafters' passes. So the
        likeliest are tried in falling numbers.
        """
        pinned: dict[int, list[str]] = {
            i: [] for i, s in enumerate(situations) if s.chain and self._drafts(s.chain)
        }
        free = {i: self._prospects(s) for i, s in enumerate(situations) if not s.chain}
        count, most, best = len(free), 0.0, pinned
        while count:
            sized, gains = _with(load, len(pinned) + count, situations), {}
            for i, prospects in free.items():
                table = self._costs_at(situations[i].band, sized).gains(self._of_models)
                own = {m: table[m][percent] - behind for m, percent, behind in prospects if table}
                if paying := {model: gain for model, gain in own.items() if gain > 0}:
                    gains[i] = paying
            top = sorted(gains, key=lambda i: -max(gains[i].values()))[:count]
            if len(top) == count and (gain := sum(max(gains[i].values()) for i in top)) > most:
                most, best = gain, pinned | {i: list(gains[i]) for i in top}
            count = max(count // 2, len(top) % count)
        return best, _with(load, len(best), situations)

    def _prospects(self, s: Situation) -> list[tuple[str, int, float]]:
        """Each model, its acceptance in percent, and the least that its catch-up costs a step."""
        prospects = []
        for model, lag in s.lags.items():
            pair = self.profile.agreement(model, self.profile.target, s.band)
            percent = round(100 * s.history.adjusted(MODELS, pair.acceptance.value))
            row_ms = self.profile.slowdown * self.profile.latencies[model].by_rows[-1] / ROWS[-1]
            prospects.append((model, percent, max(0, lag - _USUAL_LAG) * row_ms / s.horizon))
        return prospects

    def _verify_ms(self, load: Load) -> tuple[Numbers, Numbers]:
        """The target's time by length, without and with any prompt rows."""
        target = self.profile.target
        usual = Costs(self.profile, 0, load._replace(other_rows=0)).pass_ms(target)
        return usual, Costs(self.profile, 0, load).pass_ms(target) if load.other_rows else usual

    def _choose(
        self, s: Situation, tops: Collection[str], load: Load, usual: Numbers, now: Numbers
    ) -> Plan:
        """Among the lookups, and the chains in which one of `tops` proposes to the target."""
        alone = (self.profile.target,)
        if s.chain == alone or (s.chain and s.lengths):
            return Plan(s.chain, s.lengths or ())
        offers = {
            lookup: self._chances(s, lookup, confidences)
            for lookup, confidences in s.offers.items()
            if confidences and (s.chain is None or s.chain[0] == lookup)
        }
        if s.chain and self._drafts(s.chain):
            return self._best_of_models(s, [s.chain], load, usual, now, offers)[1]

        # A step's gain is the usual time of the tokens that it yields, less its own time.
        plan = Plan(s.chain, (1,), usual[0]) if s.chain else Plan(alone, (), usual[0])
        token_ms = usual[0]
        gain = token_ms - now[0]
        usable = {*self._lookups, *s.lags, *alone}
        if tops and (chains := [c for c in self._of_models if c[-2] in tops and usable >= {*c}]):
            best_gain, best = self._best_of_models(s, chains, load, usual, now, offers)
            token_ms = best.ms_per_token
            gain = token_ms - now[0]
            if best_gain > gain:
                gain, plan = best_gain, best
        s.history.chain = plan.chain

        for lookup, chances in offers.items():
            gains = tokens_per_step(chances) * token_ms - now[: len(chances) + 1]
            k = int(gains[1:].argmax()) + 1
            if gains[k] > gain:
                gain, plan = gains[k], Plan((lookup, *alone), (k,), token_ms)
        return plan

    def _best_of_models(
        self,
        s: Situation,
        chains: list[Chain],
        load: Load,
        usual: Numbers,
        now: Numbers,
        offers: Mapping[str, Numbers],
    ) -> tuple[float, Plan]:
        """The greatest gain among chains whose top drafter is a model, and its plan."""
        profile, costs = self.profile, self._costs_at(s.band, load)
        pairs = {model: profile.agreement(model, profile.target, s.band) for model in s.lags}
        alphas = {m: s.history.adjusted(MODELS, pair.acceptance.value) for m, pair in pairs.items()}
        behind = {
            m: self.catch_up_ms(m, lag, load.context) / s.horizon for m, lag in s.lags.items()
        }

        ways = [costs.drafting(chain[:-1]) for chain in chains]
        drafting = np.array([way.ms.min(axis=0) for way in ways])  # [chain][k]
        chances = np.array([[alphas[chain[-2]]] for chain in chains]).repeat(MAX_LENGTH, axis=1)
        catch_up = np.array([[sum(behind.get(m, 0) for m in chain)] for chain in chains])
        per_token = (drafting + usual) / tokens_per_step(chances) + catch_up
        token_ms = float(per_token[:, 1:].min() if s.chain else min(per_token.min(), usual[0]))

        for offer in offers.values():  # Text that a lookup can predict is easy for the models too.
            chances[:, : len(offer)] = np.maximum(chances[:, : len(offer)], offer)
        margin = _SWITCH_MARGIN * np.array([[chain != s.history.chain] for chain in chains])
        gains = tokens_per_step(chances) * (token_ms * (1 - margin) - catch_up) - drafting - now
        best, k = divmod(int(gains[:, 1:].argmax()), MAX_LENGTH)
        k += 1

        chain, way, pace = chains[best], ways[best], None
        length = dsde_length(list(s.history.kl)) if self.policy == "dsde" else k
        lengths = (*way.inner_lengths[int(way.ms[:, length].argmin())], length)
        if self.policy == "confidence":
            pace = self._pace(chain, lengths, token_ms, costs, s.band)
            pace = replace(pace, acceptance=alphas[chain[-2]], verify_ms=now)
            lengths = (*(2 * inner + 1 for inner in lengths[:-1]), length)  # As bounds.
        return gains[best, k], Plan(chain, lengths, token_ms, pace)

    def _pace(
        self, chain: Chain, lengths: tuple[int, ...], token_ms: float, costs: Costs, band: float
    ) -> ConfidencePace:
        """For what the chain's last level verifies. A token costs it `token_ms` on average."""
        *_, drafter, verifier = chain
        pair, usual = self.profile.agreement(drafter, verifier, band), lengths[-1]
        draft_ms = costs.drafting(chain[:-1]).ms[:, usual].min() / usual
        alpha, verify_ms = pair.acceptance.value, costs.pass_ms(verifier)
        pace = ConfidencePace(pair, alpha, token_ms, draft_ms, verify_ms, self.branches, usual)
        if drafter in self._growers:
            pace = replace(pace, growth_ms=costs.pass_ms(drafter)[_GROWTH_ROWS])
        if inner := lengths[:-1]:
            pace = replace(pace, below=self._pace(chain[:-1], inner, draft_ms, costs, band))
        return pace

    def catch_up_ms(self, model: str, lag: int, context: float) -> float:
        """What computing `lag` rows adds to the model's next pass."""
        if lag <= _USUAL_LAG:
            return 0.0
        whole = self.profile.pass_ms(
            model, lag, 0, lag * min(CATCH_UP_REACH, max(lag / 2, context - lag / 2))
        )
        return float(whole - self.profile.pass_ms(model, 1))

    def _chances(self, s: Situation, lookup: str, confidences: list[float]) -> Numbers:
        pair = self.profile.agreement(lookup, self.profile.target, s.band)
        return np.array([s.history.adjusted(lookup, pair.chance(c)) for c in confidences])

    def _costs_at(self, band: float, load: Load) -> Costs:
        if self.profile.observed_ms - self._costed_at > _FRESH_MS:
            self._costs, self._costed_at = {}, self.profile.observed_ms
        rough = Load(load.requests, 128 * round(load.context / 128), 0, load.plain)
        return self._costs.setdefault((band, rough), Costs(self.profile, band, rough))

    def _drafts(self, chain: Chain) -> bool:
        """Whether a model, rather than a lookup or nothing, proposes to the target."""
        return len(chain) > 1 and self.profile.is_model(chain[-2])


def _with(load: Load, drafting: int, situations: Sequence[Situation]) -> Load:
    """The load when this many of the situations draft."""
    return load._replace(
        plain=load.requests - max(1, drafting * load.requests // max(1, len(situations)))
    )
