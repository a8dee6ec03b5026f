"""A command is run whole or not at all, whatever fences it holds."""

import pytest
from helpers import block, make_task, play, scripted_policy

from sandgym.agents.bash import OPEN_HEREDOC, BashAgent
from sandgym.agents.code_blocks import parse_command

README = "# Use\n```python\nrun()\n```\nIt's done.\n```\nplain\n```"
HOLD_FENCES = [
    f"cat >README.md <<'EOF'\n{README}\nEOF",
    f'cat <<"END OF IT" >a && echo ok\n{README}\nEND OF IT\nls',
    f"cat <<-\\EOF\n{README}\n\tEOF",
    f"cat <<A <<B\n{README}\nA\n{README}\nB",
    f"git commit -m \"$(cat <<'EOF'\n{README}\nEOF\n)\"",
    "echo '# Use\n```\nrun\n```\n' >README.md",
    "python3 - <<PY\nprint('''\n```\n''')\nPY",
    "# it's a comment\nprintf %s $'it\\'s\n```\n'",
]
HOLD_NO_HEREDOC = [
    "echo $((1 << 2)) $(( (1<<2) << 1 )); ((x <<= 1))",
    "grep a <<<text",
    "echo '<<EOF' \"<<EOF\" \\<<file # <<EOF",
    "echo ${text//<<a/} ${#text} a#'b'",
    "case $x in a) ls ;; esac",
    'echo "it\'s" `date`',
    "echo it's",
    "echo $[1<<2] ${list[1]}",
    "x=$(cat <<EOF\nhi\nEOF)",
    "ask Should I use << or >>, and what's 'it?",
]


@pytest.mark.parametrize("command", HOLD_FENCES + HOLD_NO_HEREDOC)
def test_a_block_ends_at_the_fence_that_is_outside_the_command(command):
    assert parse_command(f"First:\n{block(command)}\nThat's all. Then:\n{block('submit')}") == command


@pytest.mark.parametrize("reply", [f"```bash\ncat >a <<EOF\n{README}", block(f"cat >a <<EOF\n{README}")])
async def test_a_heredoc_that_never_ends_runs_nothing(tokenizer, reply):
    policy = scripted_policy(tokenizer, [reply, block(f"ls; {HOLD_FENCES[0]}\ncat README.md"), block("submit")])
    turns = (await play(make_task(), BashAgent(), policy)).turns
    assert [turn.observation for turn in turns] == [OPEN_HEREDOC, f"{README}\n", ""]
