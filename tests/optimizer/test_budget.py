from kernelloop.agent.settings import RunSettings
from kernelloop.optimizer.budget import StudyBudget, is_left_to_gain
from kernelloop.optimizer.records import Decision
from kernelloop.optimizer.workload.report import WorkloadTarget
from kernelloop.sandbox.times import Speedup


def test_a_target_is_searched_only_for_the_calls_that_kept_kernels_leave_to_it():
    def is_searched(covered, gain, **asked):
        facts = {"instances": 9, "calls": 9, "share": 0.3, "most_gain": 1.4, "share_inside": {"Layer": covered}}
        kept = Decision(target="Layer", class_name="Layer", reason="", gain=Speedup(ratio=gain, low=gain, high=gain))
        target = WorkloadTarget(name="Linear", class_name="Linear", **facts)
        return is_left_to_gain(target, [kept], is_asked_for=bool(asked))

    assert is_searched(covered=0.2, gain=2) and not is_searched(covered=0.29, gain=2)
    assert is_searched(covered=0.29, gain=5) and is_searched(covered=0.29, gain=2, only=True)


def test_time_is_shared_out_only_where_a_model_would_use_all_of_it():
    facts = {"instances": 1, "calls": 1, "share": 0.3, "most_gain": 1.4}
    waiting = [WorkloadTarget(name=name, class_name=name, **facts) for name in "ABC"]
    budgets = (StudyBudget.of(RunSettings(), 500, [], asks_model=asks_model) for asks_model in (True, False))
    assert [round(each.portion(waiting).seconds) for each in budgets] == [100, 300]
