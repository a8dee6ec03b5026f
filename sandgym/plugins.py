"""Finding plug-ins: by a built-in name, through an entry point, as `module:attr`, or given as Python objects."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import entry_points
from typing import Annotated, Any

from pydantic import (
    ConfigDict,
    PlainSerializer,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_serializer,
    model_validator,
)

from sandgym.errors import ConfigError, error_message
from sandgym.utils.settings import Settings, describe_validation_error

GIVEN_IN_PYTHON = "<python>"  # the module, in a stored config, of an object that cannot be imported


class _ObjectName(str):
    """The name that a config has for a Python object, and that object."""

    target: Any


def _is_object(value: Any) -> bool:
    """Return whether a setting is a function, a class or an agent, and not plain data."""
    return callable(value) or hasattr(value, "run")


def _name_object(target: Any) -> _ObjectName:
    """Name an object as `module:attr` if another process can import it so."""
    module = getattr(target, "__module__", None) or "__main__"
    attribute = getattr(target, "__name__", None) or getattr(getattr(target, "func", None), "__name__", None)
    is_importable = module != "__main__" and getattr(sys.modules.get(module), attribute or "", None) is target
    name = _ObjectName(f"{module if is_importable else GIVEN_IN_PYTHON}:{attribute or type(target).__name__}")
    name.target = target
    return name


def _accept_object(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    if isinstance(value, _ObjectName):
        return value
    return _name_object(value) if _is_object(value) else validate(value)


PluginName = Annotated[str, WrapValidator(_accept_object), PlainSerializer(str, return_type=str)]
"""A setting that names a plug-in. In Python it may be the object itself, which `load` then returns."""


def registered(group: str) -> dict[str, str]:
    """List the names in the entry point group `sandgym.<group>`, each with its `module:attr`."""
    return {point.name: point.value for point in entry_points(group=f"sandgym.{group}")}


def load(target: str) -> Any:
    """Import `module:attr`. As under `python -m`, the module may lie in the working directory."""
    if isinstance(target, _ObjectName):
        return target.target
    if target.startswith(f"{GIVEN_IN_PYTHON}:"):
        raise ConfigError(f"{target} was an object in a Python program; give it again, or name it as module:attr")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(target)
    except Exception as error:
        raise ConfigError(f"cannot load '{target}': {type(error).__name__}: {error}") from error


def _name_objects(options: Any) -> Any:
    """Copy a plug-in's options as plain data, with a name in place of each object."""
    if isinstance(options, Mapping):
        return {key: _name_objects(value) for key, value in options.items()}
    if isinstance(options, list | tuple):
        return [_name_objects(item) for item in options]
    return str(_name_object(options)) if _is_object(options) else options


class Choice(Settings):
    """A plug-in's name and its options: `agent: bash`, or `agent: {name: bash, system: ...}`."""

    model_config = ConfigDict(extra="allow")
    name: PluginName

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) or _is_object(data) else data

    @model_serializer(mode="wrap")
    def _name_objects_in_options(self, serialize: SerializerFunctionWrapHandler) -> Any:
        return serialize(self.model_copy(update=_name_objects(self.model_extra or {})))

    def build(self, key: str, built_in: Mapping[str, str], **offered: Any) -> Any:
        """Call what the name stands for with the options. `key` is the config key that holds this choice.

        Each of `offered` is passed too, if there is a parameter of that name.
        """
        factory = load(self._find_target(key, built_in))
        options = self.model_extra or {}
        if hasattr(factory, "run") and not inspect.isclass(factory):  # an agent that is already built
            if options:
                raise ConfigError(f"{key}: '{self.name}' is built already, so it takes no options")
            return factory
        try:
            if isinstance(factory, type) and issubclass(factory, Settings):
                return factory.model_validate(options)
            signature = inspect.signature(factory)
            options = options | {name: value for name, value in offered.items() if name in signature.parameters}
            signature.bind(**options)
        except ValidationError as error:
            raise ConfigError(f"{key}.{describe_validation_error(error)}") from None
        except TypeError as error:
            raise ConfigError(f"{key}: '{self.name}': {error}") from None
        try:
            return factory(**options)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"{key}: '{self.name}': {type(error).__name__}: {error}") from error

    def _find_target(self, key: str, built_in: Mapping[str, str]) -> str:
        """Resolve the name to a `module:attr`."""
        if ":" in self.name:
            return self.name
        if self.name in built_in:
            return built_in[self.name]
        installed = registered(f"{key}s")
        if self.name not in installed:
            names = ", ".join([*built_in, *installed])
            raise ConfigError(f"{key}: none is named '{self.name}'; choose from {names}, or give module:attr")
        return installed[self.name]


def load_function(choice: Choice, key: str, optional_parameter: str) -> tuple[Callable[..., Any], bool]:
    """Load a user's function of one argument, and say whether it also takes the keyword `optional_parameter`.

    A class is built once with the options, and a function gets them with each call. If it cannot be called so, this
    raises a ConfigError that names the config's `key`.
    """
    options = choice.model_extra or {}
    try:
        target = load(choice.name)
        function: Any = target(**options) if inspect.isclass(target) else partial(target, **options)
        signature = inspect.signature(function)
        takes_parameter = optional_parameter in signature.parameters and optional_parameter not in options
        signature.bind(None, **({optional_parameter: None} if takes_parameter else {}))
    except Exception as error:
        raise ConfigError(f"{key}: '{choice.name}': {error_message(error)}") from error
    return function, takes_parameter
