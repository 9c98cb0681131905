import json

import pytest

from tests.helpers import ROOT
from vitprune.cli import main
from vitprune.core.analysis import STUDIES, Analysis
from vitprune.core.profile import Profile
from vitprune.core.storage import read_json

OLD_RUN = str(ROOT / "tests" / "fixtures" / "run-v1")


@pytest.mark.slow
def test_every_study_runs_on_a_model_and_leaves_its_plot(model_flags, images, tmp_path, capsys):
    flags = ["--data", str(images), "--map-from", OLD_RUN, "--sample-epochs", "0.3", "--budget", "3"]
    assert main(["analyze", *model_flags, *flags, "--num-threads", "1", "--out", str(tmp_path)]) == 0
    assert {file.stem for file in tmp_path.glob("*.png")} == set(STUDIES)
    assert "layers off" in capsys.readouterr().out

    analysis, profile = (
        read_json(tmp_path / "analysis.json", Analysis),
        read_json(tmp_path / "profile.json", Profile),
    )
    walked = {sample.plan for sample in profile.samples if sample.origin == "walk"}
    assert {sample.plan for sample in profile.trained_walks} == walked
    assert analysis.degree.samples <= len(walked)
    assert {(len(each.plan.attention), len(each.plan.gelu)) for each in analysis.criteria} == {
        (analysis.stability.attention, analysis.stability.gelu)
    }
    assert len(analysis.recovery.sites) == 2 * len(analysis.gradients.gelu) == 8
    assert [(site.kind, site.block) for site in analysis.recovery.last_block] == [
        ("attention", 3),
        ("gelu", 3),
    ]


def test_a_table_needs_no_model(tmp_path, capsys):
    rows = [f"{a},{g},{80 - a * a / 3 - g * g / 9}" for a in range(0, 7, 2) for g in range(0, 7, 2)]
    (tmp_path / "t.csv").write_text("\n".join(["attention_removed,gelu_removed,accuracy", *rows]))
    flags = ["--table", str(tmp_path / "t.csv"), "--layers", "12", "--json", "--out", str(tmp_path / "out")]
    assert main(["analyze", *flags]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["degree"]["chosen"], printed["stability"]["attention"]) == (2, 2)
    assert "gradients" not in printed


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--studies", "entropy"], "--studies"),
        (["--table", "t.csv"], "--layers"),
        (["--profile", OLD_RUN, "--studies", "criteria"], "--model"),
        (["--profile", OLD_RUN, "--studies", "transfer"], "--map-from"),
        (["--profile", OLD_RUN, "--budget", "8"], "--budget"),
        (["--profile", OLD_RUN, "--map-from", "nowhere"], "nowhere"),
    ],
)
def test_bad_requests_are_refused_before_a_folder_is_made(flags, cause, tmp_path, capsys):
    assert main(["analyze", *flags, "--out", str(tmp_path / "out")]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
