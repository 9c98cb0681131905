"""The verdict's sentences, on a stored result."""

from dataclasses import replace

import pytest

from benchmarks.pages import stored_runs
from vitprune.cli import main
from vitprune.report.summary import print_result


def printed(result, capsys):
    print_result(result)
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("gain", "points", "is_named"), [(1.25, 0, True), (1.25, -1, False), (1.01, 0, False)]
)
def test_a_conversion_that_overtakes_the_best_is_named_if_it_is_as_accurate(gain, points, is_named, capsys):
    result = stored_runs()["caltech"].result
    best = next(each for each in result.baselines if each.name == result.best_baseline)
    rival = replace(best, name="rival", speedup=gain * best.speedup, accuracy=best.accuracy + points)
    text = printed(replace(result, baselines=(result.baselines[0], best, rival)), capsys)
    assert ("another free conversion" in text) == is_named
    assert (f"over it is {result.speedup_over_best.measured / gain:.2f}x" in text) == is_named


@pytest.mark.parametrize("finetuned", [None, 90.0])
def test_a_run_says_when_it_did_not_finetune(finetuned, capsys):
    result = stored_runs()["digits"].result
    text = printed(replace(result, recovery=replace(result.recovery, finetuned=finetuned)), capsys)
    assert ("No finetuning followed." in text) == (finetuned is None)


def test_an_unknown_flag_names_its_commands_help(capsys):
    assert main(["optimize", "--timelimit", "10"]) == 2
    assert "--timelimit 10. See vitprune optimize --help." in capsys.readouterr().err
