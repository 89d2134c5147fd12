import threading
from types import SimpleNamespace

from specrouter.models import time_sharing
from specrouter.models.time_sharing import TimeSharing
from tests.live import eventually


def test_a_turn_lasts_as_long_as_the_round_before_it(monkeypatch):
    clock, rounds, sharing = SimpleNamespace(now=0), [], TimeSharing()
    monkeypatch.setattr(time_sharing, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def work(name, length):
        for _ in range(2):
            with sharing.turn() as may_go_on:
                while True:
                    eventually(lambda: len(sharing._line) > 1 or len(rounds) > 4)
                    rounds.append(name)
                    clock.now += length
                    if len(rounds) > 5 or not may_go_on():
                        break

    threads = [threading.Thread(target=work, args=each) for each in (("large", 30), ("small", 10))]
    for thread in threads:
        thread.start()
        eventually(lambda: sharing._line)
    for thread in threads:
        thread.join()
    assert rounds == ["large", "small", "small", "small", "large", "small"]


def test_a_pool_that_is_alone_is_never_asked_to_make_way():
    sharing = TimeSharing()
    for _ in range(2):
        with sharing.turn() as may_go_on:
            assert may_go_on() and not sharing.is_contended
