"""An agent of your own: it plans before it acts.

sandgym run hello --agent examples.custom_agent:Planner --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

from sandgym import Chat, Env, Message


class Planner:
    """Asks the model for a plan, and then runs each of its replies as a shell command."""

    can_branch = True  # all its state is in the conversation

    async def run(self, env: Env, chat: Chat) -> None:
        messages = [Message("user", f"{env.instruction}\nSay in one sentence how you will do it.")]
        plan = await chat.complete(messages)
        messages += [plan.message, Message("user", "Now answer with one shell command at a time, or with: done")]
        while env.turns_left:
            reply = await chat.complete(messages)
            if reply.content.strip() == "done":
                return
            turn = await env.step(reply.content)
            messages += [reply.message, Message("user", turn.observation or "[no output]")]
