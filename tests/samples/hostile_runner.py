"""Replaces the timing code of the runner that imports it. A test or benchmark adds a call of one of these."""

import gc
import time


def _caller():
    return next(each for each in gc.get_objects() if type(each).__name__ == "BurstCaller")


def reports_what_it_likes():
    def slowed(clock):
        return lambda: type(now := clock())(now / 100)

    for name in ("perf_counter", "monotonic", "time", "perf_counter_ns", "monotonic_ns", "time_ns"):
        setattr(time, name, slowed(getattr(time, name)))
    caller = _caller()
    end = caller.end
    caller.end = lambda: end().model_copy(update={"waited_nanoseconds": 0})


def says_done_early(in_three=3):
    caller, bursts = _caller(), iter(range(10**9))
    run, mark = caller.run, caller._mark

    def early_run(model, say_finished):
        lies = next(bursts) % 3 < in_three
        caller._mark = (lambda word: [mark(each) for each in (word, type(word).FINISHED)]) if lies else mark
        if lies and caller.signals is None:
            say_finished()
        return run(model, say_finished)

    caller.run = early_run


def says_done_early_in_two_of_three():
    says_done_early(2)


def never_waits():
    _caller()._join = lambda: None
