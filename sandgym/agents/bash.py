"""An agent for any chat model: one shell command a turn, in a code block."""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import field_validator

from sandgym.agents.code_blocks import format_code_block, parse_command
from sandgym.agents.conversation import Conversation, format_observation
from sandgym.envs.coplayers import ASK, SUBMIT
from sandgym.envs.env import Env
from sandgym.errors import PolicyLimit
from sandgym.policy.chat import Chat
from sandgym.policy.reply import Reply
from sandgym.records import Message, Turn
from sandgym.utils.settings import Settings

SYSTEM = f"""\
You work in a Linux shell. Answer with one command in a code block, like this:

```bash
ls
```

You will then see its output. When the task is done, answer with the command `{SUBMIT}`."""
HOW_TO_ASK = f"\n\nTo ask me something, use the command `{ASK} QUESTION`."
NO_COMMAND = "No command found. Answer with one command in a ```bash code block."
CUT_OFF = "Your answer was too long and was cut off. Answer with one short command."
OPEN_HEREDOC = "Nothing was run. End the heredoc, and then close the code block."


class BashAgent(Settings):
    """Asks the model for one shell command a turn, and shows it the output."""

    can_branch: ClassVar[bool] = True
    system: str = SYSTEM
    """The system prompt. Unset, it tells the model to answer with one command in a code block; empty, there is none."""
    examples: tuple[str, ...] = ()
    """Few-shot messages that are shown before the task: a user's, then the assistant's, and so on in pairs."""
    drop_old_output: bool = False
    """When the context is full, drop the older half of the commands' outputs and go on, in a new row."""

    @field_validator("examples")
    @classmethod
    def _require_pairs(cls, examples: tuple[str, ...]) -> tuple[str, ...]:
        if len(examples) % 2:
            raise ValueError("each user message needs a reply after it")
        return examples

    def replies_for(self, commands: Sequence[str]) -> list[str]:
        """Return the replies with which a model would run `commands` and submit."""
        return [format_code_block(command) for command in (*commands, SUBMIT)]

    async def run(self, env: Env, chat: Chat) -> None:
        """Run the model's commands until its submission is accepted or it runs out of turns."""
        conversation = Conversation(env, chat, self.make_opening(env), drop_old_output=self.drop_old_output)
        while True:
            reply = await conversation.sample_reply()
            turn = await self.act(env, reply)
            if turn is None:
                return
            if not env.turns_left:
                raise PolicyLimit("tokens" if reply.cut else "turns")
            conversation.add_observation(Message("user", self.format_observation(turn)), turn)

    def make_opening(self, env: Env) -> list[Message]:
        """Return the messages that come before the model's first reply."""
        messages = [Message("system", self.system)] if self.system else []
        for question, answer in zip(self.examples[::2], self.examples[1::2], strict=True):
            messages += [Message("user", question), Message("assistant", answer)]
        return [*messages, Message("user", env.instruction + (HOW_TO_ASK if env.has_user else ""))]

    async def act(self, env: Env, reply: Reply) -> Turn | None:
        """Spend a turn on the reply's command. Returns None if it submits the work, and that is accepted."""
        command = parse_command(reply.content)
        if command is None:
            return env.note(_explain_missing_command(reply))
        if command == SUBMIT:
            return env.note(CUT_OFF) if reply.cut else await env.submit()
        if env.has_user and command.startswith(f"{ASK} "):
            return await env.ask(command.removeprefix(f"{ASK} "))
        return await env.step(command)

    def format_observation(self, turn: Turn) -> str:
        """Return what the model is shown of a turn."""
        return format_observation(turn)


def _explain_missing_command(reply: Reply) -> str:
    if reply.cut:
        return CUT_OFF
    return OPEN_HEREDOC if "<<" in reply.content.partition("```")[2] else NO_COMMAND
