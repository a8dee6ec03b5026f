"""The docs agree with the code."""

import re
import runpy
from pathlib import Path

import pytest
from helpers import block, make_task, play, scripted_policy

from sandgym.agents.bash import BashAgent
from sandgym.loops.config import load_config

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_config_reference_is_up_to_date():
    generator = runpy.run_path(str(CHECKOUT / "scripts/config_reference.py"))
    assert generator["PAGE"].read_text() == generator["render_page"](), "run: make docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_their_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{path}#{anchor}"


def test_the_files_that_the_architecture_names_exist():
    paths = re.findall(r"`(\w+/[\w/]+\.(?:py|sh))`", (CHECKOUT / "docs/architecture.md").read_text())
    assert len(paths) > 10 and [path for path in paths if not (CHECKOUT / "sandgym" / path).exists()] == []


@pytest.mark.parametrize(
    "path",
    [*sorted(CHECKOUT.glob("examples/*.yaml")), CHECKOUT / "examples/cluster/train.yaml"],
    ids=lambda path: path.name,
)
def test_example_configs_load(path):
    assert load_config(path, {}).tasks


async def test_the_walkthrough_shows_an_episodes_real_tokens(tokenizer):
    policy = scripted_policy(tokenizer, [block("touch done"), block("submit")])
    episode = await play(make_task(), BashAgent(system="Use bash."), policy)
    page = (CHECKOUT / "docs/prompt-to-loss.md").read_text()
    segments = episode.trajectory.segments
    shown = ["·".join(map(tokenizer.decode, segment.ids)).replace("\n", "⏎") for segment in segments]
    assert re.findall(r"^segment \d, \w+ +(.*)", page, re.MULTILINE) == shown
    [row] = episode.trajectory.rows()
    assert f"one row of {len(row.ids)} tokens. Only the {len(row.positions)} sampled" in page
    assert all(f"| {' '.join(map(str, segment.ids))}" in page for segment in segments if segment.logprobs)
