"""Limits on a library's threads, and the watch on busy cores, with a pretend library and clock."""

from types import SimpleNamespace

import pytest

from delm.maths import threads


class Library:
    def __init__(self, count, interrupts_at=None):
        self.count, self.interrupts_at = count, interrupts_at

    def get_num_threads(self):
        return self.count

    def set_num_threads(self, count):
        self.count = count
        if count == self.interrupts_at:
            raise KeyboardInterrupt


def test_an_interrupt_while_a_limit_is_set_leaves_none_in_force():
    libraries = [Library(4), Library(8, interrupts_at=1)]
    limits = threads.ThreadLimits(lambda: libraries)
    with pytest.raises(KeyboardInterrupt), limits.at(1):
        pass
    with limits.at(2):
        assert [each.count for each in libraries] == [2, 2]
    assert [each.count for each in libraries] == [4, 8]


@pytest.mark.parametrize(("used", "are_busy"), [(0.95, False), (0.5, True)])
def test_the_cores_are_busy_for_a_while_after_a_thread_has_waited(monkeypatch, used, are_busy):
    clock = SimpleNamespace(wall=1.0, cpu=0.0)
    clock.perf_counter, clock.thread_time = lambda: clock.wall, lambda: clock.cpu
    monkeypatch.setattr(threads, "time", clock)
    cores = threads.Cores()
    with cores.watched():
        clock.wall, clock.cpu = 2.0, used
    assert cores.are_busy == are_busy
    clock.wall += 60
    assert not cores.are_busy
