"""The manual's commands run, its links resolve, and its reference is up to date."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import pytest

from bidwright.cli.main import bidwright as commands
from bidwright.storage.settings import Settings
from docs import reference
from tests.support.projects import COMMAND, MONDAY, read_records, run_command

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_shell(script, directory):
    path = f"{COMMAND.parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-ec", script], cwd=directory, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_reference_page_is_up_to_date():
    assert (ROOT / "docs" / "reference.md").read_text() == "\n".join(reference.iter_lines()) + "\n", "run `make docs`"


@for_each_page
def test_documented_commands_parse_and_settings_load(page, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # --config sets a variable
    for line in re.findall(
        r"^(?:\.venv/bin/)?bidwright ([^|>\n]*)", "".join(find_code_blocks(page, "sh")), re.MULTILINE
    ):
        command, words = commands, shlex.split(line, comments=True)
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        assert not command.make_context(command.name, words).args
    for text in find_code_blocks(page, "toml"):
        assert Settings(**tomllib.loads(text)).store


@for_each_page
def test_relative_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_getting_started_demo_runs(tmp_path):
    demo, tour, _ = find_code_blocks(ROOT / "docs" / "getting-started.md", "sh")
    headlines = dict(line.split(": ", 1) for line in run_shell(demo, tmp_path).splitlines())
    assert headlines.keys() >= {"bids", "evaluation", "handover", "results", "creatives", "context"}
    assert "Expected gain" in Path(headlines["report"]).read_text()
    assert "campaign-00000" in run_shell(tour, tmp_path)
    (example,) = find_code_blocks(ROOT / "docs" / "python.md", "python")
    assert "bids unchanged" in run_shell(shlex.join([sys.executable, "-c", example]), tmp_path / "bidwright-demo")


def test_getting_started_first_plan_runs(tmp_path):
    page = ROOT / "docs" / "getting-started.md"
    (tmp_path / "bidwright.toml").write_text(find_code_blocks(page, "toml")[0])
    (tmp_path / "log.csv").write_text(find_code_blocks(page, "csv")[0])
    run_shell(find_code_blocks(page, "sh")[-1], tmp_path)
    assert {row["status"] for row in read_records(tmp_path, "show", "bids", "--day", MONDAY)} == {"keyword"}
    assert "done" in run_command(tmp_path, "status").stdout
