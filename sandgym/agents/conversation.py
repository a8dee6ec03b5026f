"""What the built-in agents share: their message history, and how a turn is shown in it."""

from collections.abc import Sequence
from dataclasses import replace

from sandgym.envs.coplayers import ASK, SUBMIT
from sandgym.envs.env import Env
from sandgym.errors import PolicyLimit
from sandgym.policy.chat import Chat
from sandgym.policy.reply import Reply
from sandgym.records import Message, ToolSpec, Turn

DROPPED = "[old output dropped]"


def format_observation(turn: Turn) -> str:
    """Return what the model is shown of a turn: its output, and any exit code other than 0."""
    output = turn.observation.rstrip("\n")
    lines = [output] if output else []
    if turn.exit_code:
        lines.append(f"[exit code {turn.exit_code}]")
    return "\n".join(lines) or "[no output]"


class Conversation:
    """A history that grows by replies and observations.

    With `drop_old_output`, a full context is relieved of the older half of the commands' outputs, which starts a new
    row. The opening messages, the model's replies, what co-players said and the latest output always stay.
    """

    def __init__(self, env: Env, chat: Chat, opening: Sequence[Message], *, drop_old_output: bool) -> None:
        self._env = env
        self._chat = chat
        self._messages = list(opening)
        self._drop_old_output = drop_old_output
        self._output_indices: list[int] = []  # of the messages that may be dropped

    async def sample_reply(self, tools: Sequence[ToolSpec] = ()) -> Reply:
        """Sample the model's next reply, and append it."""
        while len(self._output_indices) > 1 and not self._has_room(tools):
            self._drop_older_half()
        while True:
            try:
                reply = await self._chat.complete(self._messages, tools)
            except PolicyLimit as limit:  # which is how an endpoint's context shows
                if str(limit) != "context" or len(self._output_indices) <= 1:
                    raise
                self._drop_older_half()
            else:
                self._messages.append(reply.message)
                return reply

    def add_observation(self, message: Message, turn: Turn | None = None) -> None:
        """Append a message that answers the latest reply, and that shows `turn` if there is one."""
        is_output = turn is not None and not _is_coplayer_turn(turn)
        if self._drop_old_output and is_output and len(message.content) > len(DROPPED):
            self._output_indices.append(len(self._messages))
        self._messages.append(message)

    def _has_room(self, tools: Sequence[ToolSpec]) -> bool:
        """Return whether the context has room for a whole reply, as far as is known."""
        context = self._chat.context
        if context is None:
            return True
        reply_tokens = min(self._env.limits.tokens_per_turn, context // 2)
        return self._chat.count_tokens(self._messages, tools) + reply_tokens <= context

    def _drop_older_half(self) -> None:
        count = len(self._output_indices) // 2
        for index in self._output_indices[:count]:
            self._messages[index] = replace(self._messages[index], content=DROPPED)
        del self._output_indices[:count]


def _is_coplayer_turn(turn: Turn) -> bool:
    return turn.exit_code is None and (turn.action or "").partition(" ")[0] in (ASK, SUBMIT)
