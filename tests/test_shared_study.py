"""Several workers on one study."""

import multiprocessing
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import optuna
import pytest
from optuna.trial import TrialState

from tests.test_run import BRIEF, stored
from vitprune import InputError, Plan
from vitprune.agents import loop
from vitprune.cli import main
from vitprune.core.profile import Sample
from vitprune.evaluator.evaluator import Evaluator
from vitprune.scale import study as shared_study
from vitprune.scale.storage import open_storage
from vitprune.scale.study import SharedStudy

PASSWORD, EVALUATIONS = "tangerine-42", 6
PLANS = [Plan((block,)) for block in range(4)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def postgresql():
    pytest.importorskip("psycopg", reason="PostgreSQL needs the driver psycopg")
    if not (shutil.which("initdb") and shutil.which("pg_ctl")):
        pytest.skip("no PostgreSQL server on PATH: docs/scaling.md says how to install one")
    # The server refuses to run as root, and another user cannot enter pytest's folders.
    user = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)

        def call(*command):
            subprocess.run([*command, "-D", "data"], cwd=folder, user=user, check=True)

        port = free_port()
        call("initdb", "-U", "vitprune", "-A", "scram-sha-256", "--pwfile", "password", "--no-sync")
        call("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F")
        try:
            yield f"postgresql://vitprune:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            call("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture(params=["journal", "postgresql"])
def storage(request, tmp_path):
    return (
        str(tmp_path / "study.log") if request.param == "journal" else request.getfixturevalue("postgresql")
    )


@pytest.fixture(scope="module")
def flags(model_flags, images, tmp_path_factory):
    flags, base = ["run", *model_flags, "--data", str(images), *BRIEF], tmp_path_factory.mktemp("profile")
    assert main([*flags, "--stop-after", "profile", "--out", str(base)]) == 0
    flags += ["--profile", str(base), "--budget", "3", "--evaluations", str(EVALUATIONS)]
    return [*flags, "--algo", "tpe", "--compare", "none", "--stop-after", "search"]


def test_workers_that_race_fill_the_budget_and_evaluate_each_plan_once(storage):
    evaluated = []

    def evaluate(plan):
        evaluated.append(plan)
        return Sample(plan, 50.0)

    def work(_):
        study = SharedStudy(storage, "race")
        for plan in PLANS:
            study.attempt("tpe", plan, 4, 3, evaluate)
        return study

    with ThreadPoolExecutor(3) as pool:
        study, *_ = pool.map(work, range(3))
    assert sorted(evaluated, key=str) == PLANS[:3]
    # Another searcher takes the score over.
    assert study.attempt("ppo", PLANS[0], 4, 3, evaluate)
    assert (len(evaluated), study.status("ppo")[1]) == (3, [Sample(PLANS[0], 50.0)])


@pytest.mark.slow
def test_two_workers_finish_a_study_though_one_is_killed(flags, storage, tmp_path, monkeypatch, capsys):
    flags, log = [*flags, "--storage", storage, "--study-name", "killed"], tmp_path / "evaluated"
    real, own = Evaluator._score, []

    def hang_in_the_second(evaluator, plan):
        if log.exists():
            log.with_suffix(".hung").write_text(str(plan))
            time.sleep(600)
        log.write_text(f"{plan}\n")
        return real(evaluator, plan)

    def record(evaluator, plan):
        own.append(str(plan))
        return real(evaluator, plan)

    monkeypatch.setattr(shared_study, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(shared_study, "DEAD_AFTER_SECONDS", 1.5)
    monkeypatch.setattr(loop, "POLL_SECONDS", 0.1)
    monkeypatch.setattr(Evaluator, "_score", hang_in_the_second)
    # Forked, it need not import torch again.
    doomed = multiprocessing.get_context("fork").Process(
        target=main, args=([*flags, "--out", str(tmp_path / "doomed")],)
    )
    doomed.start()
    monkeypatch.setattr(Evaluator, "_score", record)
    try:
        while not log.with_suffix(".hung").exists():
            assert doomed.is_alive()
            time.sleep(0.1)
        threading.Timer(1, doomed.kill).start()
        assert main([*flags, "--out", str(tmp_path / "survivor")]) == 0
    finally:
        doomed.kill()
        doomed.join()

    before, hung = log.read_text().splitlines(), log.with_suffix(".hung").read_text()
    assert len({*before, *own}) == len(before) + len(own)
    assert hung in own
    trials = optuna.load_study(study_name="killed", storage=open_storage(storage)).trials
    plans = {
        state: [str(Plan(**each.user_attrs["plan"])) for each in trials if each.state == state]
        for state in TrialState
    }
    assert (plans[TrialState.FAIL], plans[TrialState.RUNNING]) == ([hung], [])
    assert len(set(plans[TrialState.COMPLETE])) == len(plans[TrialState.COMPLETE]) == EVALUATIONS
    assert stored(tmp_path / "survivor")["searchers"][0]["evaluations"] == EVALUATIONS
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert PASSWORD.encode() not in written + "".join(capsys.readouterr()).encode()


def test_a_slow_worker_keeps_its_trial(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_study, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(shared_study, "DEAD_AFTER_SECONDS", 1.0)
    slow, watcher = (SharedStudy(str(tmp_path / "study.log"), "slow") for _ in range(2))

    def evaluate(plan):
        for _ in range(4):
            assert watcher.status("tpe")[0].is_busy
            time.sleep(0.4)
        return Sample(plan, 50.0)

    assert slow.attempt("tpe", PLANS[0], 4, 1, evaluate)
    assert len(watcher.status("tpe")[1]) == 1


def test_a_plan_that_stops_three_workers_is_given_up(tmp_path):
    study = SharedStudy(str(tmp_path / "study.log"), "fatal")
    for abandoned in (PLANS[:1], PLANS[:1], []):
        with pytest.raises(ZeroDivisionError):
            study.attempt("tpe", PLANS[0], 4, 1, lambda plan: 1 / 0)
        assert study.status("tpe")[0].abandoned == abandoned


def test_a_worker_with_other_inputs_is_refused_and_spoils_nothing(tmp_path):
    study = SharedStudy(str(tmp_path / "study.log"), "strict")
    study.agree({"pixels": "one"})
    with pytest.raises(InputError, match="has the pixels 'one', and this worker 'other'"):
        study.agree({"pixels": "other"})
    study.agree({"pixels": "one"})


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (["--storage", "study.log"], "Give both"),
        (["--storage", "notes.txt", "--study-name", "a"], "not an Optuna journal"),
        (["--storage", "nowhere/study.log", "--study-name", "a"], "cannot be used"),
        (["--storage", f"mysql://me:{PASSWORD}@localhost/a", "--study-name", "a"], "not a mysql:// URL"),
        (["--storage", f"postgresql://me:a@{PASSWORD}@localhost/a", "--study-name", "a"], "as %40"),
        ([f"--storge=postgresql://me:{PASSWORD}@localhost/a"], "me:***@localhost"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_storage_is_named_without_its_password(
    model_flags, tmp_path, monkeypatch, capsys, extra, cause
):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("Buy milk.")
    assert main(["run", *model_flags, *extra]) == 2
    error = capsys.readouterr().err
    assert cause in error
    assert PASSWORD not in error


def test_a_wrong_password_is_reported_but_not_shown(postgresql):
    with pytest.raises(InputError, match="password authentication failed") as caught:
        open_storage(postgresql.replace(PASSWORD, "clementine"))
    assert "clementine" not in str(caught.value)
