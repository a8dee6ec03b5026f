"""An observation is what a terminal would show."""

import re

import pytest
from helpers import make_task, play
from hypothesis import given
from hypothesis import strategies as st

from sandgym.envs.terminal import render_output


async def test_a_progress_bar_leaves_its_last_frame_and_the_warning_between():
    frames = "printf '\\r%4d/1500 |%0180d|' $i 0; ((i != 750)) || printf '\\nWARNING\\n'"
    episode = await play(make_task(), [f"for i in {{1..1500}}; do {frames}; done; printf '\\ndone\\n'"])
    lines = episode.turns[0].observation.splitlines()
    assert [line[:9] for line in lines] == [" 750/1500", "WARNING", "1500/1500", "done"]


async def test_a_flood_says_how_much_was_cut_in_all():
    episode = await play(make_task(), ["head -c 3000000 /dev/zero | tr '\\0' a"], observation_bytes=20)
    assert episode.turns[0].observation == f"{'a' * 10}\n[... 2999980 bytes cut ...]\n{'a' * 10}"


@pytest.mark.parametrize(
    ("raw", "shown"),
    [
        ("\x1b[1;31mFAILED\x1b[0m a\x1b(B\x1b[m\n", "FAILED a\n"),
        ("a long line\rshort\x1b[K\n", "short\n"),
        ("12345\rab", "ab345"),
        ("wait -\b\\\b|\bdone", "wait done"),
        ("a: 1\nb: 1\n\x1b[2A\x1b[2Ka: 2\n\x1b[2Kb: 2\n", "a: 2\nb: 2\n"),
        ("\x1b[?25l⠋\x1b[1G\x1b[0Kadded\x1b[?25h", "added"),
        ("\x1b]8;;http://x\x1b\\link\x1b]8;;\x07", "link"),
        ("kept\n\x1b[H\x1b[2Jafter a clear", "kept\nafter a clear"),
        ("a\r\nb\r\n", "a\r\nb\r\n"),
        pytest.param("\x1b[999999999999Cx", " " * 1000 + "x", id="far right"),
    ],
)
def test_control_sequences_are_carried_out(raw, shown):
    assert render_output(raw) == shown


@pytest.mark.fuzz
@given(st.lists(st.sampled_from(["a", "\r", "\n", "\b", "\x1b", "[", "2", *"ABCDGJK;]"])).map("".join))
def test_any_output_is_rendered(raw):
    assert not re.search("[\x08\x1b]", render_output(raw))
