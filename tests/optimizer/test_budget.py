from kernelloop.agent.settings import RunSettings
from kernelloop.optimizer.budget import StudyBudget, left_to_gain
from kernelloop.optimizer.workload.report import WorkloadTarget


def target(name, share, **share_inside):
    facts = {"instances": 9, "calls": 9, "most_gain": 1.4}
    return WorkloadTarget(name=name, class_name=name, share=share, share_inside=share_inside, **facts)


def test_a_target_is_searched_only_for_the_calls_that_kept_kernels_leave_to_it():
    def is_searched(covered, gain, **asked):
        kept = [(target("Layer", 0.9), gain)]
        return bool(left_to_gain([target("Linear", 0.3, Layer=covered)], kept, is_asked_for=bool(asked)))

    assert is_searched(covered=0.2, gain=2) and not is_searched(covered=0.29, gain=2)
    assert is_searched(covered=0.29, gain=5) and is_searched(covered=0.29, gain=2, only=True)


def test_a_resnets_stem_comes_before_the_layer_class_that_it_shares_with_the_stages():
    stage, stem, layer = target("Stage", 0.88), target("Stem", 0.04), target("Layer", 0.72, Stage=0.69, Stem=0.03)
    assert left_to_gain([stage, layer, stem], [], is_asked_for=False) == [stage, layer, stem]
    assert left_to_gain([layer, stem], [(stage, 1.4)], is_asked_for=False) == [stem, layer]
    assert left_to_gain([layer], [(stage, 1.4), (stem, 1.1)], is_asked_for=False) == []


def test_calls_inside_two_kept_kernels_are_taken_off_once():
    kept = [(target("Block", 0.5), 1.0), (target("Mlp", 0.4, Block=0.2), 1.0)]
    assert left_to_gain([target("Linear", 0.3, Block=0.15, Mlp=0.15)], kept, is_asked_for=False)


def test_time_is_shared_out_only_where_a_model_would_use_all_of_it():
    facts = {"instances": 1, "calls": 1, "share": 0.3, "most_gain": 1.4}
    waiting = [WorkloadTarget(name=name, class_name=name, **facts) for name in "ABC"]
    budgets = (StudyBudget.of(RunSettings(), 500, [], asks_model=asks_model) for asks_model in (True, False))
    assert [round(each.portion(waiting).seconds) for each in budgets] == [100, 300]
