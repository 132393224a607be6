"""The manual's `sh` and `python` blocks run as written, and its tables and links agree with the code."""

import os
import re
import subprocess
import sys
from pathlib import Path

import flags_table
import options_table
import pytest
from support import ROOT, heavy

from onnxtf_shapefix.system.javascript import PACKAGES
from onnxtf_shapefix.validation.strategies import STRATEGIES

README, MANUAL = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, *MANUAL]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


WITH_EXAMPLES = [page for page in MANUAL if blocks(page, "sh") or blocks(page, "python")]


@pytest.mark.parametrize("page", [README, *heavy(*WITH_EXAMPLES)], ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path):
    (tmp_path / "models").symlink_to(ROOT / "models")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    commands = [["bash", "-ec", block] for block in blocks(page, "sh")]
    for number, block in enumerate(blocks(page, "python")):
        (script := tmp_path / f"example_{number}.py").write_text(block)
        if "def test_" in block:
            flags = [["--shapefix-update"], []] if "golden" in block else [[]]
            commands += [[sys.executable, "-m", "pytest", *given, script] for given in flags]
        else:
            commands.append([sys.executable, script])
    for command in commands:
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"


def test_ci_runs_the_readmes_set_up_commands():
    for line in re.findall(r"^scripts/\S+(?: -i \S+)?", README.read_text(), re.M):
        assert line in (ROOT / ".ci/run").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / path if path else page).read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors, (path, anchor)


def test_the_manual_has_the_table_of_strategies():
    section = (ROOT / "docs/validation.md").read_text().partition("## Strategies")[2].partition("\n## ")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("|")]
    strategies = list(STRATEGIES)
    for strategy in strategies:  # the fallbacks follow, as they are met
        strategies += [strategy.fallback] if strategy.fallback not in (None, *strategies) else []
    in_code = {strategy.name: strategy.fallback.name if strategy.fallback else "" for strategy in strategies}
    assert [(row[0], row[-1]) for row in rows[2:]] == list(in_code.items())


def test_every_option_is_documented():
    assert flags_table.PAGE.read_text() == flags_table.page()
    assert options_table.PAGE.read_text() == options_table.page()
    assert " ".join(map("@".join, PACKAGES.items())) in (ROOT / "docs/browser.md").read_text()
