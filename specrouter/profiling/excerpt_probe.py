"""Measures what each drafter loses by reading an excerpt in place of a long text."""

from specrouter.kv.transcript import Transcript
from specrouter.models.pool import Pool
from specrouter.profiling.specimen import Specimen, catch_up, choose_view
from specrouter.routing.excerpts import SHORTEST_WINDOW, share_lost, skipped_for
from specrouter.routing.profile import Profile
from specrouter.sampling.draws import Draw, rows_of
from specrouter.speculation.driver import Call, Work
from specrouter.speculation.hints import Hints

_LEAST_SHARE = 0.5  # In a shorter text, the excerpt lacks too little for its loss to be seen.


def compare_excerpts(
    pool: Pool, profile: Profile, transcript: Transcript, specimen: Specimen
) -> Work[None]:
    """Has each drafter choose the tokens of the specimen that follow the transcript: from the
    shortest excerpt, and then from the text that a probe reads. Heads keep their guess."""
    tokens, length, hints = transcript.tokens, transcript.committed, Hints(transcript)
    answer, chooser = specimen.tokens[length:], specimen.chooser(pool.spec.rule, tokens)

    def acceptance(drafter: str) -> Work[float | None]:
        view = transcript.view(drafter)
        if view.length + len(answer) > pool.models[drafter].context:
            return None
        if not transcript.reserve([drafter], len(specimen.tokens)):
            return None
        yield from catch_up(profile, transcript, drafter)
        transcript.extend(answer[:-1])
        rows = rows_of(tokens, len(answer))
        call = Call(transcript, drafter, len(tokens), len(rows), (Draw(chooser, tokens, rows),))
        [chosen] = yield call._replace(hints=hints.after(drafter, rows))
        transcript.restart_step()
        return sum(p.token == token for p, token in zip(chosen, answer, strict=True)) / len(rows)

    for drafter, context in pool.excerptable.items():
        skipped = skipped_for(length, SHORTEST_WINDOW, context)
        if drafter in pool.heads or (share := share_lost(length, skipped)) < _LEAST_SHARE:
            continue
        transcript.skip(drafter, skipped)
        short = yield from acceptance(drafter)
        choose_view(transcript, specimen, drafter, context)
        if short is None or transcript.view(drafter).skipped >= skipped:
            continue
        if (long := (yield from acceptance(drafter))) is not None:
            profile.excerpt_loss(drafter).add((long - short) / share, len(answer))
