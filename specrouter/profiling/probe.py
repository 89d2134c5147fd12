"""Measures every model on recent text, so that a chain that nobody runs can still be found."""

from itertools import product

from specrouter.kv.cache import KvCache
from specrouter.kv.transcript import Transcript
from specrouter.models.executor import PAGE_SIZE
from specrouter.models.pool import Pool
from specrouter.profiling.excerpt_probe import compare_excerpts
from specrouter.profiling.specimen import Specimen, catch_up, choose_view, rows_in_a_pass
from specrouter.routing.agreement import band
from specrouter.routing.profile import Profile
from specrouter.sampling.draws import Draw, rows_of
from specrouter.sampling.proposal import Proposal
from specrouter.sampling.sampler import Sampler
from specrouter.speculation import driver
from specrouter.speculation.drafters.drafter import DrafterInputs
from specrouter.speculation.drafters.roster import STANDING, WEIGHTLESS
from specrouter.speculation.driver import Call, Job, Work
from specrouter.speculation.verdict import judge

_POSITIONS = 32  # Compared in one probe: two passes of each model, after its catch-up.
_HEAD_DRAFT = 4  # A head's later tokens are accepted less often, so it is probed on whole drafts.
_WEIGHT = 4  # Probes are rare, so each of their tokens counts as this many live ones.
_SHARE = 0.01  # Of the engine's working time.
_IDLE_PRICE = 0.1  # Idle time is charged at this fraction.
_BUSY_CREDIT_MS = 1000  # Under traffic with no pause, a probe starts once this much is saved up.


def compare(
    pool: Pool, profile: Profile, transcript: Transcript, specimen: Specimen, weight: int
) -> Work[None]:
    """Has every model choose each token of the specimen that follows the transcript, and records
    how each pair agrees. It stops early if there are too few pages."""
    text, sampling = specimen.tokens[transcript.committed :], specimen.sampling
    growth, length = len(text), len(specimen.tokens)
    for drafter, context in pool.excerptable.items():
        choose_view(transcript, specimen, drafter, context)
    models = [n for n, m in pool.models.items() if transcript.state(n).length + growth <= m.context]
    heads = [name for name in models if name in pool.heads]
    chooser = specimen.chooser(pool.spec.rule, transcript.tokens)
    if not transcript.reserve(models, length):
        return
    for model in reversed(models):  # The target first, which brings along those that read its KV.
        # Some heads are left only the states of wanted rows.
        yield from catch_up(profile, transcript, model, int(model == pool.target and bool(heads)))

    size = min(PAGE_SIZE, rows_in_a_pass(profile, pool.target))
    if depths := [model.head.depth for model in pool.models.values() if model.head]:
        size = min(_HEAD_DRAFT, *depths)
    offers = _offers(transcript, chooser.sampler, text)
    for first in range(0, len(text), size):
        start, tokens = len(transcript.tokens), transcript.tokens
        if not transcript.reserve(models, length):
            return
        transcript.extend(text[first : first + size])
        places = rows_of(tokens, len(tokens) - start + 1)[:-1]
        found = {name: proposals[first : first + size] for name, proposals in offers.items()}
        offered = {name: list(map(bool, proposals)) for name, proposals in found.items()}
        drafts = {
            n: [each[0] if each else Proposal(0, 0) for each in proposals]
            for n, proposals in found.items()
        }
        for head, place in product(heads, places):  # As in a draft, from its own guessed states.
            draw = Draw(chooser, tokens, [place], drafting=True)
            [proposals] = yield Call(transcript, head, place.position + 1, 1, (draw,))
            drafts.setdefault(head, []).extend(proposals)
        for model in models[len(heads) :]:
            draws = [
                Draw(chooser, tokens, places, draft, measure=True) for draft in drafts.values()
            ]
            draws.append(Draw(chooser, tokens, places, drafting=True))
            *verified, proposals = yield Call(
                transcript, model, len(tokens) - 1, len(places), (*draws,)
            )
            for (drafter, draft), chosen in zip(drafts.items(), verified, strict=True):
                record = profile.observed(drafter, model, band(sampling.temperature))
                for i, there in enumerate(offered.get(drafter, [True] * len(chosen))):
                    verdict = judge((drafter, model), [draft[i]] if there else [], [chosen[i]])
                    record.observe(there, verdict.outcomes, verdict.divergences, weight)
                    if drafter in heads and draft[i].token != chosen[i].token:
                        break  # A draft would have ended here, so its later guesses never count.
            in_pieces = pool.models[model].bridge  # A divergence from those would mean nothing.
            drafts[model] = (
                [p._replace(logits=None, scores=None) for p in proposals]
                if in_pieces
                else proposals
            )
        chooser.commit(tokens)
        transcript.commit()


def _offers(
    transcript: Transcript, sampler: Sampler, text: list[int]
) -> dict[str, list[list[Proposal] | None]]:
    """What each drafter without weights would have offered for each token of the text."""
    so_far = Transcript(KvCache({"": ""}, 0), transcript.tokens, None)
    inputs = DrafterInputs(so_far, sampler, transcript.tokens, [])
    drafters = {name: WEIGHTLESS[name].begin(inputs) for name in STANDING}
    offers: dict[str, list[list[Proposal] | None]] = {name: [] for name in drafters}
    for token in text:
        for name, drafter in drafters.items():
            offers[name].append(drafter.offer(1))
        so_far.extend([token])
        so_far.commit()
    return offers


class Prober:
    """Runs `compare` on the latest answer, one pass at a time, within a share of the time."""

    def __init__(self, pool: Pool, cache: KvCache, profile: Profile, timed: driver.Timed) -> None:
        self.spent_ms = 0.0
        self._pool = pool
        self._cache = cache
        self._profile = profile
        self._timed = timed
        self._credit_ms = 0.0
        self._latest: Specimen | None = None
        self._under_way: tuple[Job, Transcript] | None = None

    def notice(self, specimen: Specimen) -> None:
        long_enough = len(specimen.tokens) - specimen.prompt_length >= PAGE_SIZE
        if long_enough and len(self._pool.models) > 1:
            self._latest = specimen

    def earn(self, working_ms: float) -> None:
        self._credit_ms = min(self._credit_ms + _SHARE * working_ms, 2 * _BUSY_CREDIT_MS)

    def is_due(self, idle: bool) -> bool:
        if self._under_way:
            return idle or self._credit_ms > 0
        return self._latest is not None and self._credit_ms > (0 if idle else _BUSY_CREDIT_MS)

    def advance(self, idle: bool) -> None:
        """Runs one pass of a probe that is due."""
        began = self._profile.observed_ms
        if not self._under_way:
            self._begin()
        if self._under_way:
            job = self._under_way[0]
            if job.call and not job.error:
                driver.serve([(job, job.call)], self._pool.models[job.call.model], self._timed)
            if job.error or not job.call:
                self.abandon()
        spent = self._profile.observed_ms - began
        self._credit_ms -= spent * (_IDLE_PRICE if idle else 1)
        self.spent_ms += 0 if idle else spent

    def abandon(self) -> None:
        if self._under_way:
            job, transcript = self._under_way
            job.work.close()
            transcript.release()
            self._under_way = None

    def _begin(self) -> None:
        specimen, self._latest = self._latest, None
        assert specimen is not None
        specimen = specimen._replace(tokens=[*specimen.tokens])  # Its request may still be running.
        split = max(specimen.prompt_length, len(specimen.tokens) - _POSITIONS)
        transcript = specimen.transcript(self._cache, split)
        job = Job(self._probe(transcript, specimen))
        self._under_way = job, transcript
        job.resume()

    def _probe(self, transcript: Transcript, specimen: Specimen) -> Work[None]:
        yield from compare_excerpts(self._pool, self._profile, transcript, specimen)
        yield from compare(self._pool, self._profile, transcript, specimen, _WEIGHT)
