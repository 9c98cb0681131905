"""The code samples of the README and the docs. Python runs on a tiny model; commands meet their parsers."""

import argparse
import importlib
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import vitprune
from benchmarks import pages
from tests.helpers import ROOT, random_images, tiny_vit
from tests.joint_models import rows_for, tiny_mlp
from vitprune import api
from vitprune.cli import build_parser, main
from vitprune.cli import run as run_command
from vitprune.compression.space import SearchSpace
from vitprune.core.config import Config
from vitprune.core.storage import write_json

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
RUNS_READ = re.compile(r"""(?<!out=)["'](runs/[\w-]+)""")
PROGRAMS = ("vitprune", "train_agent.py")


def samples(page, *languages):
    """Each behind as many empty lines as come before it, so that a traceback gives the page's line."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, fence.start(2)) + fence[2]
        for fence in FENCE.finditer(text)
        if fence[1] in languages
    ]


def pages_with(*languages):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if samples(page, *languages)], ids=lambda page: page.name
    )


def split_commands(sample):
    for line in sample.replace("\\\n", " ").splitlines():
        lexer, words = shlex.shlex(line, posix=True, punctuation_chars=True), []
        lexer.whitespace_split = True
        for word in [*lexer, ";"]:
            if word.strip(lexer.punctuation_chars):
                words.append(word)
            elif words:
                yield words
                words = []


class ParsedError(Exception):
    """Ends a benchmark before its work."""


def check_command(words):
    """Commands of other programs pass."""
    if words[0] == "make":
        assert re.search(rf"^{words[1]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for place, word in enumerate(words):
        is_run = place == 0 or re.search(r"python|torchrun|=", words[0])
        if is_run and word in PROGRAMS:
            return check_flags(["run"] * word.endswith(".py") + words[place + 1 :])
        if word.startswith("benchmarks.") and words[place - 1] == "-m":
            return check_benchmark(word, words[place + 1 :])
        if word.startswith("examples/"):
            assert (ROOT / word).is_file()
    return None


def check_flags(words):
    flags = vars(build_parser().parse_args(words))
    if flags.pop("command") is run_command.execute:
        config = Config.of({name: flags[name] for name in flags.keys() - {"as_json", "progress"}})
        # These files would have to exist.
        SearchSpace(
            replace(config, trained_agent=None, profile=None, latency_table=None, out=None, resume=False)
        )


def check_benchmark(module, words):
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        raise ParsedError(parse_args(parser))

    benchmark = importlib.import_module(module).main
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ParsedError):
        patch.setattr(sys, "argv", [module, *words])
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        benchmark()


@pages_with("sh", "bash")
def test_commands_have_flags_that_exist_and_agree(page, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text(
        "".join(each for each in samples(page, "python") if "Searcher)" in each)
    )
    for sample in samples(page, "sh", "bash"):
        for words in split_commands(sample):
            check_command(words)


@pytest.mark.parametrize(
    "sample",
    [
        "vitprune run --speed 2",
        "cd x && python train_agent.py --model M \\\n  --resume  # no --out",
        "torchrun --nproc-per-node 2 -m vitprune run --algo nobody",
        "python -m benchmarks.listing --images many",
        "python examples/absent.py",
        "make absent",
    ],
)
def test_wrong_command_is_caught(sample):
    with pytest.raises((vitprune.InputError, SystemExit, AssertionError)):
        for words in split_commands(sample):
            check_command(words)


def test_the_reference_is_what_make_docs_writes():
    # In a new process, since other tests add to the registry of runtimes and reorder it.
    code = "import runpy; print(runpy.run_path('docs/make_reference.py')['reference'](), end='')"
    written = subprocess.check_output([sys.executable, "-X", "utf8", "-c", code], cwd=ROOT, encoding="utf-8")
    assert (ROOT / "docs/reference.md").read_text(encoding="utf-8") == written


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_tables_are_what_the_result_files_give(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    emptied = pages.TABLE.sub(r"\1 -->\n", text)
    (tmp_path / "page.md").write_text(emptied, encoding="utf-8")
    assert pages.filled(tmp_path / "page.md") == text != emptied


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_to_a_heading_of_it(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / (name or page.name)
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in (re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)


@pages_with("python")
@pytest.mark.slow
def test_python_samples_run(page, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(images, "photos")
    Image.new("RGB", (20, 30), "teal").save("cat.jpg")
    code = samples(page, "python")
    for run in set(RUNS_READ.findall("".join(code))):
        shutil.copytree(ROOT / "tests" / "fixtures" / "run-v1", run)
    if "served/" in "".join(code):
        (command,) = (each for each in samples(page, "sh") if "vitprune export" in each)
        shutil.copytree(ROOT / "tests" / "fixtures" / "run-v1", "runs/mine")
        assert main(next(split_commands(command))[1:]) == 0

    def brief_compress(model, data, **options):
        """A given plan spares the search, whose reach would hang on the timing of so small a model."""
        plan = vitprune.Plan(widths={"0": 16}) if "env" in options else vitprune.Plan((1, 2, 3), (1, 2, 3))
        write_json(tmp_path / "brief.json", plan)
        brief = {"plan": "brief.json", "epochs": 0, "num_threads": 1}
        return api.compress(tiny_vit() if isinstance(model, str) else model, data, **options | brief)

    monkeypatch.setattr(vitprune, "compress", brief_compress)
    # What the pages leave to the reader.
    names = {
        "vitprune": vitprune,
        "dense": tiny_vit(),
        "model": tiny_vit(),
        "batch": random_images(40),
        "image": Image.new("RGB", (20, 30), "teal"),
        "my_transform": v2.Compose(
            [v2.Resize((16, 16)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
        ),
        "MyModel": tiny_mlp,
        "mlp": tiny_mlp(),
        "rows": rows_for(tiny_mlp()),
        "my_trainer": lambda model: model,
    }
    for sample in code:
        exec(compile(sample, page, "exec"), names)
