from dataclasses import replace

import pytest

from tests.helpers import ROOT
from vitprune import Result
from vitprune.core.storage import read_json
from vitprune.report import summary, terminal

TEXT = "[bold]:cat:[/] " + "x" * 200


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")


def test_a_note_stays_text_on_one_line_and_a_brief_task_draws_nothing(capsys):
    progress = terminal.TerminalProgress()
    for _ in progress.track("Brief", [1]):
        progress.note(TEXT + "\x1b")
    assert capsys.readouterr() == ("", TEXT + "\\x1b\n")


def test_a_name_in_the_summary_stays_text(capsys):
    result = read_json(ROOT / "tests/fixtures/run-v1/result.json", Result)
    summary.print_result(replace(result, folder=TEXT))
    assert TEXT in capsys.readouterr().out


@pytest.mark.parametrize("is_live", [False, True])
def test_nested_bars_show_their_share_and_only_a_live_one_uses_control_codes(monkeypatch, capsys, is_live):
    for name in ("BAR_DELAY_SECONDS", "REDRAW_SECONDS", "LOGGED_REDRAW_SECONDS"):
        monkeypatch.setattr(terminal, name, 0)
    progress = terminal.TerminalProgress(is_live)
    with progress.task("[red]Outer", 4) as outer:
        outer(1)
        with progress.task("Inner", 2) as inner:
            inner(5)
    shown = capsys.readouterr().err
    assert all(each in shown for each in ("[red]Outer", " 25%", "Inner", "100%"))
    assert ("\x1b" in shown) == is_live
    assert shown.count("\x1b[?25l") == shown.count("\x1b[?25h")
