"""Programs that follow the docs of release 0.2 write the curves that they wrote with it."""

import pytest

from support.released import curves
from support.released.programs import FOR_TRACKERS, PROGRAMS
from support.waiting import ROOT

RECORDED = curves.recorded()

# Every intended difference: the program, the words of CHANGELOG.md that announce the difference,
# and the lines that replace those of the record for the same name and sink. "-" is no curve.
CHANGES = [
    (
        "a_restart_at_zero",
        "`resume_step=0` opened a path that held a run",
        ["loss | 0=0.875 1=3.375 0=1.625 | memory jsonl board"],
    ),
    (
        "a_watch_with_clipping",
        "A watched loop clipped its gradients, with no `measure()`",
        [
            "grad_max/0.weight | 0=0.65625 1=0.65625 | memory jsonl board callback final",
            "grad_max/1.weight | 0=1.64062 1=1.64062 | memory jsonl board callback final",
        ],
    ),
    (
        "a_watch_of_everything",
        "A watch also logs `heatmap/weight_norm`, and `heatmap/update_ratio`",
        [
            "heatmap/update_ratio | 2 | memory board wandb mlflow",
            "heatmap/weight_norm | 2 | memory board wandb mlflow",
        ],
    ),
]


def expected(program, sinks):
    result = dict(RECORDED[program])
    for changed, _, lines in CHANGES:
        if changed == program:
            result |= curves.from_lines(lines)
    return curves.to_lines({key: x for key, x in result.items() if key[0] in sinks and x != "-"})


@pytest.mark.parametrize("program", PROGRAMS)
def test_local_sinks(program):
    assert curves.to_lines(curves.run_locally(program)) == expected(program, curves.LOCAL)


@pytest.mark.slow
@pytest.mark.parametrize("program", FOR_TRACKERS)
def test_wandb_and_mlflow(program, store):
    experiment_id = store.get_experiment_by_name("tests").experiment_id
    result = curves.run_with_trackers(program, store, experiment_id)
    assert curves.to_lines(result) == expected(program, curves.TRACKERS)


def test_the_changelog_announces_each_difference():
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert [words for _, words, _ in CHANGES if words not in changelog] == []
