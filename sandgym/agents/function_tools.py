"""The interface of a tool, and the tools that are Python functions."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol, get_type_hints

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from sandgym.envs.env import Env
from sandgym.errors import ConfigError, SandboxError, SandgymError
from sandgym.policy.rendering.openai_format import make_tool_spec
from sandgym.records import ToolCall, ToolSpec, Turn
from sandgym.utils.settings import describe_validation_error
from sandgym.utils.user_code import is_network_error

ToolFunction = Callable[..., Awaitable[Any]]


class Tool(Protocol):
    """Something that the model can call."""

    @property
    def spec(self) -> ToolSpec:
        """Its description, in OpenAI's form."""

    async def run(self, env: Env, call: ToolCall) -> Turn | None:
        """Spend a turn on a call. Returns None if that submits the work, and it is accepted."""


def describe_call(call: ToolCall) -> str:
    """Return the action that is recorded for a call which is no shell command."""
    return f"{call.name} {call.arguments}"


@dataclass(frozen=True)
class FunctionTool:
    """An async function whose first parameter is the Env. A built-in one returns what `Tool.run` does."""

    function: ToolFunction
    arguments_model: type[BaseModel]
    spec: ToolSpec
    is_built_in: bool

    @staticmethod
    def from_function(function: ToolFunction, *, is_built_in: bool) -> "FunctionTool":
        """Describe a tool by its function's name, docstring and parameters. The first parameter, the Env, is hidden."""
        if not (inspect.iscoroutinefunction(function) and inspect.signature(function).parameters):
            raise ConfigError(f"agent.tools: {function!r} must be an `async def` whose first parameter is the Env")
        name = function.__name__
        type_hints = get_type_hints(function, include_extras=True)
        _env, *parameters = inspect.signature(function).parameters.values()
        fields: dict[str, Any] = {}
        for parameter in parameters:
            default = ... if parameter.default is parameter.empty else parameter.default  # ... means required
            fields[parameter.name] = (type_hints.get(parameter.name, str), default)
        arguments_model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)

        schema = arguments_model.model_json_schema()
        for subschema in (schema, *schema["properties"].values()):
            subschema.pop("title", None)  # titles would only cost tokens
        spec = make_tool_spec(name, inspect.getdoc(function), schema)
        return FunctionTool(function, arguments_model, spec, is_built_in)

    async def run(self, env: Env, call: ToolCall) -> Turn | None:
        try:
            arguments = self.arguments_model.model_validate_json(call.arguments)
        except ValidationError as error:
            return env.note(f"Bad arguments: {describe_validation_error(error)}", describe_call(call))
        try:
            result = await self.function(env, **dict(arguments))
        except Exception as error:
            if not self._is_shown_to_model(error):
                raise
            result = f"{type(error).__name__}: {error}"
        if isinstance(result, Turn) or (result is None and self.is_built_in):
            return result
        return env.note(str(result), describe_call(call))

    def _is_shown_to_model(self, error: Exception) -> bool:
        """Return whether an error becomes an observation, so that a bad argument cannot abort the episode.

        sandgym's own errors propagate, except a SandboxError in a custom tool, which a bad path is enough to cause.
        So do network errors: an outage of the tool's service is not the model's doing.
        """
        if isinstance(error, SandgymError):
            return not self.is_built_in and isinstance(error, SandboxError)
        return not is_network_error(error)
