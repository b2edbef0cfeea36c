"""Every form of `key=`, compiled into a function from a call's arguments to a name."""

import re
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from .arguments import Arguments, Parameters
from .errors import LockConfigError
from .names import Name, clean_name
from .stable import Unstable, as_sent, digest, stable_bytes, stable_json
from .text import encode, quoted

Key = str | Sequence[str] | Callable[..., Name] | None
KeyFunction = Callable[[Arguments], str]

_formatter = string.Formatter()
_FIELD = re.compile(r"([^.\[]*)((?:\.[^.\[]+|\[[^\]]+\])*)")
_STEP = re.compile(r"\.([^.\[]+)|\[([^\]]+)\]")


def compile_key(key: Any, parameters: Parameters) -> KeyFunction:
    subject = parameters.subject
    build: Callable[[Arguments], Any]
    if key is None:
        build = _hashed(parameters, None)
    elif isinstance(key, str):
        clean_name(key, f"{subject}: key")
        build = _template(key, parameters)
    elif isinstance(key, list | tuple | set | frozenset) and all(isinstance(n, str) for n in key):
        build = _hashed(parameters, key) if key else lambda arguments: subject
    elif callable(key):
        build = parameters.adapt(key, "key")
    else:
        raise LockConfigError(
            f'{subject}: key={key!r} is not valid. Give a template such as "order:{{order_id}}", '
            "a list of parameter names, or a function that returns a name."
        )
    label = f"{subject}: key"
    return lambda arguments: clean_name(build(arguments), label)


def _hashed(parameters: Parameters, only: Iterable[str] | None) -> KeyFunction:
    """Arguments at their default are left out, so that a new parameter changes no key."""
    subject, defaults = parameters.subject, parameters.defaults
    default_forms = {}
    for name, default in defaults.items():
        with suppress(Unstable):
            default_forms[name] = stable_bytes(default)
    if parameters.var_positional:
        default_forms[parameters.var_positional] = stable_bytes(())
    chosen = None if only is None else set(only)
    for name in chosen or ():
        parameters.reader(name, f"key {only!r}")
    flatten = chosen is None or parameters.var_keyword not in chosen

    def build(arguments: Arguments) -> str:
        parts: list[bytes] = []
        if parameters.models:
            arguments = _with_model_fields(parameters, arguments)
        flat = parameters.flattened(arguments) if flatten else arguments
        for name in sorted(flat if chosen is None else chosen.intersection(flat)):
            value = flat[name]
            if name in defaults and value is defaults[name]:
                continue
            try:
                form = stable_bytes(value)
            except Unstable as problem:
                raise _unstable(subject, name, problem) from None
            if form != default_forms.get(name):
                parts += (encode(name), form)
        return f"{subject}:{digest(*parts)}"

    return build


def _with_valid_models(parameters: Parameters, arguments: Arguments) -> Arguments:
    try:
        return parameters.with_models(arguments)
    except Exception:  # The task itself reports bad input, and its validators may need a context.
        return arguments


def _with_model_fields(parameters: Parameters, arguments: Arguments) -> Arguments:
    """A model and any dict that spells it are one key, whatever order a set in it was sent in."""
    valid = _with_valid_models(parameters, arguments)
    return arguments | {
        # What a default factory adds to a dict may differ each time.
        name: value.model_dump(exclude_defaults=True, exclude_unset=value is not arguments[name])
        for name, model in parameters.models.items()
        if isinstance(value := valid[name], model) and value is not parameters.defaults.get(name)
    }


def _template(template: str, parameters: Parameters) -> KeyFunction:
    subject, option = parameters.subject, f"key {quoted(template)}"
    try:
        parsed = list(_formatter.parse(template))
    except ValueError as problem:
        raise LockConfigError(
            f"{subject}: {option} is not a valid template: {problem}. "
            "Write a brace as {{ or }}."
        ) from None
    pieces = [
        (text, None if field is None else _field(field, spec or "", conversion, parameters, option))
        for text, field, spec, conversion in parsed
    ]

    def build(arguments: Arguments) -> str:
        if parameters.models:
            arguments = _with_valid_models(parameters, arguments)
        name = ""
        for text, fill in pieces:
            name += text + fill(arguments) if fill else text
        return name

    return build


def _field(
    field: str, spec: str, conversion: str | None, parameters: Parameters, option: str
) -> KeyFunction:
    subject = parameters.subject
    match = _FIELD.fullmatch(field)
    if not match or not match[1].isidentifier() or conversion not in (None, "r", "s", "a"):
        raise LockConfigError(
            f"{subject}: {option} has the field {quoted('{' + field + '}')}. Name one of the "
            f"parameters in it: ({', '.join(parameters.names)})."
        )
    read = parameters.reader(match[1], option)
    steps = _STEP.findall(match[2])
    nested_spec = _template(spec, parameters) if "{" in spec else None
    plain = not (steps or spec or conversion)

    def fill(arguments: Arguments) -> str:
        try:
            value = read(arguments)
            if plain and type(value) in (str, int):
                return str(value)
            for attribute, item in steps:
                value = _step(value, attribute, item)
            value = _formatter.convert_field(_formattable(as_sent(value), conversion), conversion)
            return format(value, nested_spec(arguments) if nested_spec else spec)
        except Unstable as problem:
            raise _unstable(subject, field, problem) from None
        except (AttributeError, LookupError, TypeError, ValueError) as problem:
            raise LockConfigError(
                f"{subject}: {option} cannot fill {quoted(field)} from this call "
                f"({type(problem).__name__}: {problem}). Change the key or the argument."
            ) from None

    return fill


def _step(value: Any, attribute: str, item: str) -> Any:
    if not (attribute and hasattr(value, "model_dump")):
        value = as_sent(value)
    if attribute:
        return value[attribute] if isinstance(value, Mapping) else getattr(value, attribute)
    # JSON turns a dict's integer keys into strings.
    if item.isdecimal() and not (isinstance(value, Mapping) and item in value):
        return value[int(item)]
    return value[item]


def _formattable(value: Any, conversion: str | None) -> Any:
    """The value itself if it prints the same everywhere; a tuple and its list do not."""
    kind: Any = type(value)
    if conversion in ("r", "a") and kind.__repr__ is object.__repr__:
        raise Unstable(f"the repr of a {kind.__qualname__} is its address in memory")
    prints_itself = kind.__str__ is not object.__str__
    if prints_itself or value is None or isinstance(value, int | float):
        return value
    return stable_json(value)


def _unstable(subject: str, argument: str, problem: Unstable) -> LockConfigError:
    return LockConfigError(
        f"{subject}: the argument {quoted(argument)} cannot be part of a key: {problem}. "
        "Pass an id in its place, or name the arguments that matter with key=."
    )
