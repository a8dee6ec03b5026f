"""`view` and `edit` on files as repositories hold them."""

import pytest
from helpers import make_task
from hypothesis import assume, given
from hypothesis import strategies as st

from sandgym.agents.file_tools import edit, view
from sandgym.agents.text_file import FileProblem, TextFile
from sandgym.envs.env import Env
from sandgym.envs.limits import Limits


@pytest.fixture
async def env(provider):
    async with Env(make_task(), provider, Limits(turns=99, command_seconds=60)) as env:
        await env.reset()
        yield env


EDITS = {
    "CRLF": (b"a\r\nb\r\nc\r\n", "a\nb", "a\nx\ny", b"a\r\nx\r\ny\r\nc\r\n"),
    "a line added to CRLF": (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
    "mixed endings": (b"a\r\nb\nc\r\n", "a\nb\nc", "A\nb\nC", b"A\r\nb\nC\r\n"),
    "the CR itself": (b"a\r\nb\r\n", "a\r\n", "a\n", b"a\nb\r\n"),
    "a BOM": (b"\xef\xbb\xbfa = 1\n", "a = 1", "é = 2", "\ufeffé = 2\n".encode()),
    "UTF-16": ("é\r\nb\r\n".encode("utf-16"), "b", "😀\nc", "é\r\n😀\r\nc\r\n".encode("utf-16")),
    "Latin-1": (b"# \xa9\nx = 'caf\xe9'\n", "x = 'caf\ufffd'", "y = 'caf\ufffd'", b"# \xa9\ny = 'caf\xe9'\n"),
    "two swapped": (b"caf\xe9 na\xefve", "caf\ufffd na\ufffdve", "na\ufffdve, caf\ufffd", b"na\xefve, caf\xe9"),
    "no last newline": (b"\ta\x0cb", "b", "\\n\\c%s\\0101", b"\ta\x0c\\n\\c%s\\0101"),
    "a large file": (b"x = 1\n" * 91_000 + b"end\n\n", "end", "END", b"x = 1\n" * 91_000 + b"END\n\n"),
}


async def test_an_edit_changes_nothing_but_what_was_asked(env):
    for name, (before, old, new, after) in EDITS.items():
        await env.sandbox.upload({name: before}, ".")
        turn = await edit(env, name, new, old)
        assert (turn.exit_code, await env.sandbox.download(name)) == (0, after), name


async def test_an_edit_keeps_modes_and_links_and_follows_the_shells_folder(env):
    await env.step("mkdir d; cd d; echo old >f; chmod 751 f; ln f hard; ln -s f soft; set -Cxv")
    await edit(env, "soft", "new", "old")
    await env.step("set +xv")
    turn = await env.step("cat hard; stat -c %a f; readlink soft; ls -A /tmp")
    assert turn.observation == "new\n751\nf\n"


async def test_what_cannot_be_shown_or_edited_says_why(env):
    await env.step("mkfifo pipe; printf 'a\\0' >binary; printf 'caf\\xe9 a1' >latin; truncate -s 20M big")
    reasons = {"none": "no such", ".": "not a regular", "pipe": "not a regular", "binary": "not text", "big": "larger"}
    for path, reason in reasons.items():
        for turn in (await view(env, path), await edit(env, path, "b", "a")):
            assert reason in turn.observation and turn.exit_code == 1
    assert "not UTF-8" in (await edit(env, "latin", "é", "a1")).observation
    assert await env.sandbox.download("latin") == b"caf\xe9 a1"


async def test_a_view_shows_whole_lines_and_says_what_is_left(env):
    files = {"dos": "\ufeffa\r\nb\x0cc\r\n", "empty": "", "wide": "x" * 10**6 + "\nb", "long": "line\n" * 5000}
    await env.sandbox.upload(files, ".")
    assert (await view(env, "dos")).observation.startswith("     1\ta\n     2\tb\x0cc\n[the file has CRLF")
    assert (await view(env, "empty")).observation == "[the file has 0 lines]"
    assert (await view(env, "wide")).observation.endswith("x\n[lines 2 to 2 follow]\n")
    assert (await view(env, "long", 2, 5000)).observation.endswith("   834\tline\n[lines 835 to 5000 follow]\n")


async def test_a_background_jobs_output_never_gets_into_a_file(env):
    await env.sandbox.upload({"f": "a\n" * 200_000 + "old"}, ".")
    await env.step("while :; do echo QUJD; done &")
    turn = await edit(env, "f", "new", "old")
    assert await env.sandbox.download("f") == b"a\n" * 200_000 + (b"old" if turn.exit_code else b"new")


@pytest.mark.fuzz
@given(st.lists(st.sampled_from([b"a", b"b", b"\n", b"\r\n", b"\xe9", "é".encode()]), min_size=4), st.data())
def test_replacing_text_with_itself_changes_no_byte(pieces, data):
    content = b"".join(pieces)
    shown = content.decode(errors="replace").replace("\r\n", "\n")
    old = shown[data.draw(st.integers(0, 3)) :][: data.draw(st.integers(1, 9))]
    assume(old)
    try:
        splice = TextFile(content).plan_edit(old, old)
    except FileProblem as problem:
        assert "more than once" in str(problem)
    else:
        assert content[: splice.start] + splice.data + content[splice.end :] == content
