"""A function's parameters, and the arguments of one call by name."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from inspect import Parameter
from typing import Any

from .errors import LockConfigError
from .text import did_you_mean, quoted

Arguments = dict[str, Any]

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Parameters:
    def __init__(self, subject: str, function: Callable[..., Any], *, bound: bool = False) -> None:
        """`bound` says that the first parameter is the task itself."""
        self.subject = subject
        self._function = function
        parameters = list(inspect.signature(function).parameters.values())
        if bound and parameters and parameters[0].kind not in _VARIADIC:
            del parameters[0]
        self._signature = inspect.Signature(parameters)
        self.names = [item.name for item in parameters]
        self.defaults = {
            item.name: item.default for item in parameters if item.default is not item.empty
        }
        self.var_keyword = _first_of_kind(parameters, Parameter.VAR_KEYWORD)
        self.var_positional = _first_of_kind(parameters, Parameter.VAR_POSITIONAL)
        self._simple = all(item.kind is item.POSITIONAL_OR_KEYWORD for item in parameters)
        self._name_set = set(self.names)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Every parameter's value, defaults included. A call that does not fit is a TypeError."""
        if self._simple:  # Signature.bind costs more than the rest of a key.
            given = dict(zip(self.names, args), **kwargs)  # noqa: B905
            arguments = self.defaults | given
            if len(given) == len(args) + len(kwargs) and arguments.keys() == self._name_set:
                return arguments
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as problem:
            raise TypeError(f"{self.subject}: {problem}") from None
        bound.apply_defaults()
        return bound.arguments

    def reader(self, field: str, option: str) -> Callable[[Arguments], Any]:
        """Reads the argument that `option` names, which may be one of the `**kwargs`."""
        if field in self._name_set:
            return lambda arguments: arguments[field]
        if (rest := self.var_keyword) is not None:
            return lambda arguments: arguments[rest][field]
        raise LockConfigError(
            f"{self.subject}: {option} uses {quoted(field)}, but the parameters are "
            f"({', '.join(self.names)}).{did_you_mean(field, self.names)}"
        )

    def adapt(self, callback: Any, option: str) -> Callable[[Arguments], Any]:
        """Lets `callback` take the arguments that it names, or else all of them in order."""
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise LockConfigError(f"{self.subject}: {option} must be a plain function.")
        try:
            signature = inspect.signature(callback)
        except ValueError:  # Built-ins such as str have none.
            signature = inspect.signature(lambda *args: None)
        call = self._by_name(callback, signature) or self._in_order(callback, signature, option)
        if not self.models:
            return call
        return lambda arguments: call(self.with_models(arguments))

    def _by_name(
        self, callback: Callable[..., Any], signature: inspect.Signature
    ) -> Callable[[Arguments], Any] | None:
        parameters = signature.parameters.values()
        if any(item.kind in (item.POSITIONAL_ONLY, item.VAR_POSITIONAL) for item in parameters):
            return None
        named = [item for item in parameters if item.kind is not item.VAR_KEYWORD]
        unknown = [item for item in named if item.name not in self._name_set]
        # Names that the function lacks stand for its arguments in order, if it takes any that way.
        if self.names != [self.var_keyword] and (
            any(item.default is item.empty for item in unknown)
            or (self.names and named and len(unknown) == len(named))
        ):
            return None
        if len(named) < len(parameters):
            return lambda arguments: callback(**self.flattened(arguments))

        def call(arguments: Arguments) -> Any:
            known = arguments | self.flattened(arguments)
            return callback(**{item.name: known[item.name] for item in named if item.name in known})

        return call

    def _in_order(
        self, callback: Callable[..., Any], signature: inspect.Signature, option: str
    ) -> Callable[[Arguments], Any]:
        def spread(function: Callable[..., Any], arguments: Arguments) -> Any:
            bound = inspect.BoundArguments(self._signature, arguments)
            return function(*bound.args, **bound.kwargs)

        if self.var_positional is None and self.var_keyword is None:
            try:
                spread(signature.bind, dict.fromkeys(self.names))
            except TypeError:
                raise LockConfigError(
                    f"{self.subject}: {option} takes {signature}, but is called with "
                    f"({', '.join(self.names)}). Give it those parameters, or some of them by name."
                ) from None
        return lambda arguments: spread(callback, arguments)

    def flattened(self, arguments: Arguments) -> Arguments:
        """The arguments with `**kwargs` spread out, as if each had a parameter."""
        if self.var_keyword is None:
            return arguments
        flat = dict(arguments)
        extra: Arguments = flat.pop(self.var_keyword)
        return flat | extra

    def with_models(self, arguments: Arguments) -> Arguments:
        """The arguments as the body gets them: a publisher has a model, and a worker its dict."""
        return arguments | {
            name: model.model_validate(arguments[name])
            for name, model in self.models.items()
            if isinstance(arguments[name], dict)
        }

    @cached_property
    def models(self) -> dict[str, Any]:
        """The parameters that are annotated with a pydantic model."""
        hints: dict[str, Any] = {}
        with suppress(AttributeError, NameError, SyntaxError, TypeError):
            hints = typing.get_type_hints(inspect.unwrap(self._function))
        return {
            name: kind
            for name in self.names
            for hint in [hints.get(name)]
            for kind in (hint, *_optional(hint))
            if hasattr(kind, "model_validate")
        }


def _optional(hint: Any) -> tuple[Any, ...]:
    members = typing.get_args(hint)
    return members if len(members) == 2 and type(None) in members else ()


def _first_of_kind(parameters: list[Parameter], kind: Any) -> str | None:
    return next((item.name for item in parameters if item.kind is kind), None)
