"""The viewer in headless Chromium."""

import asyncio
import os
import re
import shutil
import subprocess
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import SANDGYM, cli_in_process, eventually
from judge_server import JudgeServer
from letters import tiny_config
from recorded import HOSTILE, record_episode, write_run_folder

import sandgym
from sandgym.records import Message, Segment, Trajectory
from sandgym.runs.analysis.filters import FILTERS

pytestmark = [pytest.mark.browser, pytest.mark.usefixtures("own_cache")]


@pytest.fixture
async def page():
    from playwright.async_api import async_playwright

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        yield page
        await browser.close()
    assert errors == []


def expect(locator):
    from playwright.async_api import expect

    expect.set_options(timeout=30_000)
    return expect(locator)


@contextmanager
def serve_viewer(*runs):
    with subprocess.Popen([*SANDGYM, "view", *runs, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http\S+", server.stdout.readline())[0]
        finally:
            server.terminate()


async def open_view(page, url, address):
    """Load a view afresh, as if its link had been sent to someone."""
    await page.goto("about:blank")
    await page.goto(f"{url}#{address}")
    await expect(page.locator("main > div:last-child .view > *").last).to_be_visible()


def write_report(*runs):
    assert cli_in_process("view", *runs, "--html", "report.html").returncode == 0
    return Path("report.html").resolve().as_uri()


async def test_a_run_is_followed_while_it_trains_and_takes_nothing_from_the_reader(page, tiny_folder):
    may_go_on = asyncio.Semaphore(0)

    async def wait_for_reader(line):
        await may_go_on.acquire()

    async def take_a_step(episodes_then):
        may_go_on.release()
        await expect(page.locator(".total")).to_have_text(f"{episodes_then} episodes")

    Path("runs").mkdir()
    config = tiny_config(tiny_folder, steps=5, group_size=24, eval_every=0, callbacks=wait_for_reader)
    with serve_viewer("runs") as url:
        await open_view(page, url, "episodes")
        await expect(page.locator("main")).to_contain_text("no run here yet")
        training = asyncio.create_task(sandgym.train_async(config, out="runs/live"))
        await expect(page.locator(".total")).to_have_text("4 episodes")
        await expect(page.get_by_label("Run")).to_have_value("live")

        await page.get_by_label("Task", exact=True).press_sequentially("LETT")
        await take_a_step(28)
        await page.keyboard.type("ERS")
        await expect(page.get_by_label("Task", exact=True)).to_have_value("LETTERS")
        await page.wait_for_url(re.compile("task=LETTERS"))

        await page.locator("tbody a").first.focus()
        focused = await page.locator(":focus").text_content()
        await page.evaluate("scrollTo(0, 300)")
        await take_a_step(52)
        assert (await page.locator(":focus").text_content(), await page.evaluate("scrollY")) == (focused, 300)

        await page.locator(".reason").first.select_text()
        may_go_on.release()
        await expect(page.locator(".state")).to_contain_text("paused")
        await asyncio.to_thread(eventually, lambda: len(sandgym.RunFolder.open("runs/live").metrics()) == 4)
        await page.wait_for_timeout(2500)  # one more poll
        assert await page.evaluate("getSelection().toString()") == "done"
        await page.evaluate("getSelection().removeAllRanges()")
        await expect(page.locator(".total")).to_have_text("76 episodes")

        await page.get_by_role("link", name="Curves").click()
        reward_chart = page.get_by_label("Mean reward")
        await reward_chart.focus()
        await page.keyboard.press("End")
        await page.keyboard.press("ArrowLeft")
        for _ in range(3):
            may_go_on.release()
        lines = (await training).metrics()
        await expect(page.locator(".facts")).to_contain_text("→")
        await expect(reward_chart.locator(".u-value").first).to_have_text("2")
        await page.keyboard.press("Enter")
        await expect(page.locator(".total")).to_have_text("24 episodes")
        await expect(page.locator("tbody .good")).to_have_count(round(24 * lines[2]["success"]))


@pytest.fixture(scope="module")
def runs(tiny_folder, tmp_path_factory):
    """A folder of real runs: one with branches, one with aborts, two of coding tasks, and one that is damaged."""
    folder = tmp_path_factory.mktemp("runs")
    config = tiny_config(tiny_folder, agent="letters:Speller", branching=[6, 2], steps=4, eval_every=0)
    sandgym.train(config, out=folder / "branched")
    judge = JudgeServer({"tidy": 0.5})
    judge.next_faults = ["failing"] * 2
    rewards = [judge.config(criteria=[{"name": "tidy", "description": "It is tidy."}], retries=0)]
    coding = {"path": "coding", "only": ["grow-todo-list", "fix-pagination"]}
    sandgym.run(coding, agent="oracle", per_task=3, rewards=rewards, retries=0, out=folder / "aborted")
    judge.close()
    sandgym.run(coding, agent={"name": "script", "commands": ["ls", "ls"]}, limits={"turns": 1}, out=folder / "idle")
    (folder / "damaged").mkdir()
    (folder / "damaged/config.yaml").write_text("a: [")
    return folder


async def test_steps_tokens_and_branches_of_a_training_run(page, runs):
    run = sandgym.RunFolder.open(runs / "branched")
    with serve_viewer(runs) as url:
        await open_view(page, url, "curves?run=branched")
        await expect(page.locator(".damage")).to_contain_text("damaged: ")
        held_out = page.get_by_label("Held-out success").locator(".u-value")
        await expect(held_out.last).to_contain_text("at step 4")
        pointer_area = page.get_by_label("Mean reward").locator(".u-over")
        await pointer_area.hover()  # its middle, which is step 2
        await expect(held_out).to_have_text(["2", "\N{EN DASH}"])
        await pointer_area.click()
        await page.get_by_label("Result").select_option("solved")
        await expect(page.locator("tbody tr")).to_have_count(round(12 * run.metrics()[2]["success"]))

        await page.locator("tbody a").first.click()
        await expect(page.locator(".entry.action pre")).to_have_text("printf a >said")
        await expect(page.locator(".diff .added")).to_have_text("+a")
        await page.get_by_role("link", name="Tokens").click()
        await expect(page.locator(".facts")).to_contain_text("in step 2")
        [episode] = [episode for episode in run.episodes() if f"id={episode.id}&" in page.url]
        [row] = episode.trajectory.rows()
        await expect(page.locator(".token.trained")).to_have_count(len(row.positions))
        await page.locator(".token.trained").first.hover()
        first_token = f"position {row.positions[0]} · id {row.ids[row.positions[0]]} · loss"
        await expect(page.locator(".readout")).to_contain_text(first_token)
        await page.locator(".tokens").press("ArrowRight")
        await expect(page.locator(".readout")).to_contain_text(f"position {row.positions[0] + 1} ·")

        await page.locator(".facts a").first.click()
        await expect(page.locator(".columns .advantage")).to_have_count(12)
        await expect(page.locator(".tree li")).to_have_count(6 + 12)
        await page.get_by_role("link", name="Two side by side").click()
        await expect(page.locator(".side .badges .badge:first-child")).to_have_text(["solved", "reward 0"])

        await open_view(page, url, "episode?run=branched&id=eval-0-0-0&as=tokens")
        await expect(page.locator(".token.sampled")).to_have_count(2)
        await expect(page.locator("main")).not_to_contain_text("carries loss")
        await open_view(page, url, "tasks?run=branched")
        await page.locator(".rate a").first.click()
        await expect(page.locator(".total")).to_have_text("12 episodes")


@pytest.mark.parametrize("served", [True, False], ids=["served", "report"])
async def test_a_diagnosis_an_episodes_rewards_and_a_comparison(page, runs, served):
    with serve_viewer(runs) if served else nullcontext(write_report(runs)) as url:
        await open_view(page, url, "curves?run=aborted")
        await expect(page.locator(".diagnosis")).to_contain_text("2 of 6 (33.3%) have no reward")
        await page.locator(".diagnosis a").first.click()
        await expect(page.locator("h1 .badge")).to_have_text("aborted")

        await open_view(page, url, "episodes?run=aborted&task=todo&result=solved")
        await page.locator("tbody a").first.click()
        names = ["task reward", "step 1", "step 2", "step 3", "judge", "judge.tidy", "total"]
        await expect(page.locator(".rewards th")).to_have_text(names)
        await expect(page.locator(".rewards")).to_contain_text("because of tidy")
        await expect(page.locator(".diff")).to_contain_text('+elif command == "add":')

        await open_view(page, url, "compare?run=aborted&a=idle")
        await expect(page.locator("h1")).to_contain_text("+100 points")
        await expect(page.locator(".notes")).to_contain_text("limits.turns differs: 1 in A, and 50 in B")
        await page.locator(".pair a").first.click()
        await expect(page.locator("tbody .reason")).to_have_text("used all its turns")


async def test_the_server_and_a_report_filter_alike(page, runs):
    values = ["", "TODO", "ok", "eval", "train", "solved", "aborted", "cut_off", "letters", "eval-0-1", "0", "1.5", "2"]
    queries = [{"run": run, item.key: value} for run in ("branched", "aborted") for item in FILTERS for value in values]
    search = "queries => Promise.all(queries.map(query => fetchData('episodes', query)))"
    answers = []
    with serve_viewer(runs) as served:
        for url in (served, write_report(runs)):
            await open_view(page, url, "episodes")
            pages = await page.evaluate(search, queries)
            answers.append([(answer["total"], [row["id"] for row in answer["rows"]]) for answer in pages])
    assert answers[0] == answers[1] and len({total for total, _ in answers[0]}) > 8


VIEWS = (
    "curves?run=branched", "tasks?run=branched&by=task", "episodes?run=aborted", "aborts?run=aborted",
    "compare?run=aborted&a=idle", "episode?run=aborted&id=eval-0-1-2", "episode?run=branched&id=train-0-0-0&as=tokens",
    "group?run=branched&id=train-0-0", "pair?run=aborted&id=eval-0-1", "curves?run=damaged",
)  # fmt: skip


@pytest.mark.parametrize("width", [1280, 360])
async def test_each_view_fits_its_window_and_the_keyboard_reaches_all_of_it(page, runs, width):
    """With SCREENSHOTS=DIR, it also saves a picture of each."""
    list_reachable = "() => [...document.querySelectorAll('a, input, select, summary, button, .plot')]"
    is_missed = "element => element.checkVisibility() && !element.closest('.rate') && !element.wasFocused"
    await page.set_viewport_size({"width": width, "height": 800})
    with serve_viewer(runs) as url:
        for number, view in enumerate(VIEWS):
            await open_view(page, url, view)
            assert await page.evaluate("document.documentElement.scrollWidth") <= width, view
            if folder := os.environ.get("SCREENSHOTS"):
                await page.screenshot(path=f"{folder}/{number}-{width}.png", full_page=True)
            await page.evaluate("addEventListener('focusin', event => event.target.wasFocused = true)")
            for _ in range(await page.evaluate(f"({list_reachable})().length") + 10):
                await page.keyboard.press("Tab")
            assert await page.evaluate(f"({list_reachable})().filter({is_missed}).length") == 0, view


@pytest.mark.parametrize("served", [True, False], ids=["served", "report"])
async def test_markup_stays_text_everywhere(page, tokenizer, served):
    hostile = dict.fromkeys(("task", "kind", "reason", "diff"), HOSTILE) | {
        "grader_output": f"FAILED {HOSTILE}",
        "named_rewards": {HOSTILE: 1},
        "reward_reasons": {HOSTILE: HOSTILE},
        "tampering": (HOSTILE,),
        "refused_hosts": (HOSTILE,),
    }
    commands = "cat notes", f"echo '{HOSTILE}'", "submit"
    episode = await record_episode(tokenizer, commands, instructions=(HOSTILE,), **hostile)
    prompt = Segment(None, (), "", messages=(Message("user", HOSTILE),))
    reply = Segment(len(episode.trajectory.segments), (), f"<think>{HOSTILE}</think>{HOSTILE}", logprobs=())
    episode = replace(episode, trajectory=Trajectory((*episode.trajectory.segments, prompt, reply)))
    aborted = replace(episode, id=HOSTILE, group=HOSTILE, outcome="aborted", reward=None, attempt_rewards=())
    solved = replace(episode, attempt_rewards=(1,))
    run = write_run_folder(Path("runs/run"), [episode, aborted], model="HuggingFaceTB/SmolLM2-135M-Instruct")
    run.add_metrics({"step": 0, "named_rewards": {HOSTILE: 1}})
    write_run_folder(Path("runs/<img src=x>"), [solved], agent={"name": "bash", "system": HOSTILE})
    views = "curves?", "tasks?", "episodes?", "aborts?", "compare?", "group?id=g", "pair?id=g", "episode?id=g-0"
    with serve_viewer("runs") if served else nullcontext(write_report("runs")) as url:
        for view in ("episode?id=g-0&as=tokens", *views):
            await open_view(page, url, f"{view}&run=run")
            await expect(page.locator("main > div:last-child")).to_contain_text(HOSTILE[:40])
            assert (await page.title(), await page.locator("img, main script").count()) == ("sandgym", 0)
        for part in (".rewards td:last-child", ".diff", ".lines", ".conversation", ".reply details"):
            await expect(page.locator(part).first).to_contain_text(HOSTILE[:40])
        await expect(page.locator(".reply details pre")).to_be_hidden()
        await page.get_by_role("link", name="Episodes").click()
        await page.locator("[name=outcome]").select_option("aborted")
        await page.locator("[name=text]").fill("CAT NOTES")
        await expect(page.locator(".total")).to_have_text("1 episode")
        await page.locator("tbody a").first.click()
        await expect(page.locator("h1")).to_contain_text("<img src=x")
