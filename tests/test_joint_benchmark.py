import sys
from dataclasses import replace

import pytest

from benchmarks import joint, joint_workloads, workloads
from benchmarks.joint_record import Comparison
from tests.joint_models import BRIEF, rows_for, tiny_mlp
from vitprune.core.config import Config
from vitprune.core.storage import read_json
from vitprune.predictor import probes
from vitprune.runtimes.timing import Repeats
from vitprune.workload import Objects


@pytest.mark.slow
def test_each_method_is_measured_once_and_paired_with_ours(tmp_path, monkeypatch, capsys):
    config = replace(Config.of(BRIEF), in_memory_model=True, in_memory_data=True, metric="f1")
    monkeypatch.setattr(
        joint_workloads, "configure", lambda _: (config, Objects(tiny_mlp(), rows_for(tiny_mlp())))
    )
    monkeypatch.setattr(workloads, "ROOT", tmp_path)
    monkeypatch.setattr(workloads, "RESULTS", tmp_path / "benchmarks" / "results")
    monkeypatch.setattr(probes, "RANDOM_WIDTHS", 0)
    monkeypatch.setattr(joint, "REPEATS", Repeats(0.01))
    monkeypatch.setattr(joint, "LATENCY_PLANS", 1)
    flags = ["joint", "--workload", "fraud", "--fewer-params", "80", "--recovery-minutes", "0.002"]
    flags += ["--methods", "int8", "sequential"]
    monkeypatch.setattr(sys, "argv", [*flags, "--latency"])
    joint.main()
    assert "Predicted latency" in (printed := capsys.readouterr().out)

    ours, *others = read_json(tmp_path / "benchmarks/results/joint-fraud.json", Comparison).rows
    assert ours.method == "ppo" and len(others) == 5
    for row in others:
        assert row.above_ours.measured == pytest.approx(row.accuracy - ours.accuracy)
        assert (row.fewer_params >= 80) == (row.method != "int8")

    monkeypatch.setattr(joint, "Bench", None)
    monkeypatch.setattr(sys, "argv", flags)
    joint.main()
    assert printed.endswith(capsys.readouterr().out)
