"""Everything public, a line for each name. `make api` writes it to public_api.txt."""

import argparse
import ast
import inspect
import re
import textwrap
from pathlib import Path
from typing import get_type_hints

import feedline as fl
from feedline import cli, compat
from feedline._checks.registry import CODES
from tests.package.changes import described

SNAPSHOT = Path(__file__).with_name("public_api.txt")

MODULES = (fl, compat, fl.errors, fl.image)
MADE_BY_FEEDLINE = {fl.Dataset, compat.Dataset, fl.Encoder, fl.Finding, fl.Report, fl.Splits}
"""Their constructors are not public."""
PROTOCOLS = {"__bool__", "__call__", "__getitem__", "__iter__", "__len__"}
FOR_FRAMEWORKS = {"sampler"}
"""Only frameworks look these up."""


class _Spelt(str):
    __repr__ = str.__str__


def arguments(function, *, skip=0):
    def bare(parameter):
        default = parameter.default
        if inspect.isclass(default) and default is not parameter.empty:
            default = _Spelt(default.__name__)
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return str(inspect.Signature([bare(parameter) for parameter in parameters]))


def attributes(cls):
    """What an instance has beyond its class: fields, and all that a method assigns to `self`."""
    yield from inspect.get_annotations(cls)
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if ast.unparse(node.value) == "self" else []


def members(name, cls, exported):
    """A base that is public too is named, and its members are left to it."""
    inherited = [base for base in cls.__mro__[1:] if base in exported]
    for base in cls.__mro__[1:]:
        if base in exported or (base.__module__ == "builtins" and base is not object):
            yield f"{name} is a {exported.get(base, base.__name__)}"
    for owner in cls.__mro__:
        is_ours = owner.__module__.partition(".")[0] == "feedline"
        if not is_ours or any(issubclass(base, owner) for base in inherited):
            continue
        for member in {*vars(owner), *attributes(owner)} - FOR_FRAMEWORKS:
            if member.startswith("_") and member not in PROTOCOLS:
                continue
            value = inspect.getattr_static(cls, member, None)
            if inspect.isfunction(value):
                yield f"{name}.{member}{arguments(value, skip=1)}"
            elif isinstance(value, (classmethod, staticmethod)):
                yield f"{name}.{member}{arguments(getattr(cls, member))}"
            else:
                yield f"{name}.{member}"


def exports():
    found = [
        (f"{module.__name__}.{name}", getattr(module, name))
        for module in MODULES
        for name in module.__all__
    ]
    classes = {value: name for name, value in reversed(found) if inspect.isclass(value)}
    for name, value in found:
        if inspect.isfunction(value):
            yield name + arguments(value)
        elif inspect.ismodule(value):
            yield name
        elif not inspect.isclass(value):
            yield f"{name} = {value!r}"
        elif classes[value] != name:
            yield f"{name} = {classes[value]}"
        else:
            is_built = value not in MADE_BY_FEEDLINE and not issubclass(value, Exception)
            yield name + arguments(value) if is_built else name
            yield from members(name, value, classes)
    for name, cls in results().items():
        yield from members(name, cls, classes)


def results():
    """The classes that users get back and never import."""
    batches = fl.range(2).batch(2)
    profile = get_type_hints(fl.Dataset.profile)["return"]
    parts = get_type_hints(compat.read_data_sets)["return"]
    return {
        "result of preview": get_type_hints(fl.Dataset.preview)["return"],
        "result of profile": profile,
        "result of profile.slowest": get_type_hints(profile)["slowest"],
        "result of read_data_sets": parts,
        "result of read_data_sets.train": get_type_hints(parts)["train"],
        "result of to_jax": type(batches.to_jax()),
        "result of to_torch": type(batches.to_torch()),
    }


def keras_callback():
    """The rest of what `to_keras` returns is Keras's, and depends on its backend."""
    from feedline._adapters.keras.callback import DataCheckpoint

    yield f"result of to_keras.callback{arguments(DataCheckpoint, skip=1)}"


def trainer():
    """Its methods are those of transformers."""
    from feedline import huggingface

    for name in huggingface.__all__:
        yield f"feedline.huggingface.{name}{arguments(getattr(huggingface, name).__init__, skip=1)}"


def command_line(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from command_line(command)
            continue
        for flag in action.option_strings or [action.metavar]:
            values = action.choices or ([action.metavar] if flag.startswith("-") else [None])
            yield from (f"command {parser.prog} {flag} {value or ''}".strip() for value in values)


def environment_variables():
    for path in Path(fl.__file__).parent.rglob("*.py"):
        for name in re.findall(r'"(FEEDLINE_\w+)"', path.read_text("utf-8")):
            yield f"variable {name}"


def current():
    findings = (f"finding {code}" for code in CODES)
    parts = exports(), keras_callback(), command_line(cli._parser()), environment_variables()
    return sorted({line for part in (*parts, trainer(), findings) for line in part})


def stored():
    return SNAPSHOT.read_text("utf-8").splitlines()


if __name__ == "__main__":
    lines = current()
    print(described(stored(), lines) or "The public surface has not changed.")
    SNAPSHOT.write_text("\n".join(lines) + "\n", "utf-8")
