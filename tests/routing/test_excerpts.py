import pytest

from specrouter.names import TextView
from specrouter.routing.agreement import Average
from specrouter.routing.cost import Costs, Load
from specrouter.routing.excerpts import Excerpts
from specrouter.routing.gain import Situation
from tests.routing.simulation import World

COSTS = {"small": (4, 0.7), "big": (50, 8)}
WORLD = World(COSTS, {("small", "big"): 0.7}, context_share=6e-5)


def length_read(tokens, view=None, loss=None, context=10**6, **situation):
    profile = WORLD.profile()
    if loss is not None:
        profile.excerpt_losses["small"] = Average(loss, 1000)
    view, excerpts = view or TextView(0, tokens, tokens), Excerpts(profile, Load(1, tokens))
    return tokens - excerpts.choose("small", context, view, tokens, Situation(**situation))


@pytest.mark.parametrize("tokens", [640, 3520, 32000])
def test_a_short_answer_gets_the_same_excerpt_at_any_context(tokens):
    assert length_read(tokens, remaining=128) == 160


def test_a_short_prompt_is_read_whole():
    assert length_read(150) == 150


def test_a_drafter_that_needs_the_text_reads_it_for_a_long_answer():
    assert length_read(3520, loss=0.3, remaining=100) < 3520
    assert length_read(3520, loss=0.3, produced=900) == 3520
    assert length_read(3520, loss=0.0, produced=900) == 160


def test_a_drafter_that_has_read_the_text_goes_on_with_it():
    assert length_read(1000, TextView(0, 1000, 2), remaining=128) == 1000


def test_an_excerpt_is_cut_afresh_once_it_is_long_or_far_behind():
    assert length_read(3520, TextView(3200, 320, 1)) == 320
    assert length_read(3520, TextView(3200, 320, 300)) == 160
    assert length_read(32000, TextView(3200, 28800, 1), produced=28000) < 3000


def test_an_excerpt_fits_the_drafters_context():
    assert length_read(3520, loss=0.5, context=1024, produced=900) in (512, 544)
    assert length_read(3520, TextView(2520, 1000, 1), context=1024) == 160


def test_an_excerpt_makes_its_drafter_cheaper_and_no_other_model():
    whole, cut = (Costs(WORLD.profile(), 0, Load(1, 9000, 0, e)) for e in ((), (("small", 160),)))
    assert cut.pass_ms("small")[0] == Costs(WORLD.profile(), 0, Load(1, 160)).pass_ms("small")[0]
    assert cut.pass_ms("big")[0] == whole.pass_ms("big")[0]
