"""The public names, signatures and flags, read from the code.

``python -m tests.promises.surface`` writes docs/reference.md. With ``--release`` it also pins them
in released.json, unless that would break what is pinned already.
"""

import dataclasses
import inspect
import json
import sys
from functools import cached_property
from pathlib import Path

import typer

import mlic_fast as mf
from mlic_fast.cli import app
from mlic_fast.models.registry import _MODELS
from tests.promises import arguments

RELEASED = Path(__file__).with_name("released.json")
REFERENCE = Path(__file__).parents[2] / "docs/reference.md"
PACKAGES = [name for name in mf.__all__ if inspect.ismodule(getattr(mf, name))]
# Members and parameters that only the package itself and torch use.
NOT_PUBLIC = {"forward", "extra_repr", "reset_parameters", "run_backbone"}
NOT_PUBLIC |= {"can_freeze", "decision_rule", "positive_matrix", "self", "processes", "track"}
NOT_PUBLIC |= {"extractor", "open_features", "check_takes_images", "is_matrix"}
# Set on instances, where inspecting a class does not find them.
ATTRIBUTES = {
    mf.Graph: {
        "edge_index": "[2, E] int64: sources, then targets, in the order they were given.",
        "weight": "[E] float32, in the same order.",
    },
    mf.models.Model: {
        "labels": "The labels' names, in the order of the logits.",
        "backbone": "The module that `forward_features` runs.",
        "head": "The module that `forward_head` runs.",
    },
}
LABEL_OPTIONS = set(inspect.signature(mf.read_labels).parameters) - {"path", "split"}
INTRODUCTION = """# Reference

The public names, with `import mlic_fast as mf`, and every flag. A program written against them, or
against the attributes that the other pages describe, keeps working in later releases. `help()`
gives the full docstrings; the `track` and `processes` arguments there are internal.
`python -m tests.promises.surface` generates this page.
[Files and rules](file-formats.md) is its second part.

## Common arguments

An argument is explained under its function. If it is not, it has the meaning that is given here.
"""
SETTINGS = "These are the keys of a [recipe](training.md#recipes), of `--set` and of `load_recipe`."
OPTIONS = "They go where settings go, or to `create_model`, whose defaults these are."


def public():
    """(name, object) for each public name, followed by its members if it is a class."""
    homes = [("mf", mf), *((f"mf.{name}", getattr(mf, name)) for name in PACKAGES)]
    for prefix, module in homes:
        for name in module.__all__:
            value = getattr(module, name)
            if not inspect.ismodule(value):
                yield f"{prefix}.{name}", value
            if inspect.isclass(value):
                yield from ((f"{prefix}.{name}.{key}", member) for key, member in members(value))


def members(cls):
    yield from ((name, property(doc=text)) for name, text in ATTRIBUTES.get(cls, {}).items())
    for name, member in vars(cls).items():
        if (name.startswith("_") and name != "__matmul__") or name in NOT_PUBLIC:
            continue
        if isinstance(member, property | cached_property):
            yield name, member
        elif inspect.isroutine(member):
            yield name, getattr(cls, name)


def parameters(value):
    """As they are written, with "*" before the keyword-only ones. None for what is not called."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return None
    if dataclasses.is_dataclass(value) and value.__name__ != "Preprocessing":
        # Made by the library: its fields are public, and their order and defaults are not.
        return ["*", *(f"{f.name}=" for f in dataclasses.fields(value) if f.name[0] != "_")]
    if value in (mf.Graph, mf.models.Model):
        return None
    signature = inspect.signature(value)
    written = []
    for p in signature.parameters.values():
        if p.kind is p.KEYWORD_ONLY and "*" not in written:
            written.append("*")
        if p.name not in NOT_PUBLIC:
            name = f"**{p.name}" if p.kind is p.VAR_KEYWORD else p.name
            written.append(name if p.default is p.empty else f"{name}={shown(p.default)}")
    return written


def shown(default):
    plain = default is None or isinstance(default, str | int | float | tuple)
    return repr(default) if plain else "..."


def commands():
    return typer.main.get_command(app).commands


def is_flag(parameter):
    return parameter.opts[0].startswith("--")


def surface():
    found = {name: parameters(value) for name, value in public()}
    for name in mf.list_models():
        options = mf.models.model_options(name).items()
        found[f"model {name}"] = ["*", *(f"{key}={shown(value)}" for key, value in options)]
    for name, command in commands().items():
        found[f"mlic-fast {name}"] = [p.name for p in command.params if not is_flag(p)] + ["*"]
        for p in filter(is_flag, command.params):
            spellings = p.opts + p.secondary_opts
            found[f"mlic-fast {name}"] += [flag + ("" if p.required else "=") for flag in spellings]
    return found


def breaks(released, current):
    """The names with which a program written against ``released`` could fail."""
    return [
        name
        for name, old in released.items()
        if name not in current or not (old == current[name] or _accepts(old, current[name]))
    ]


def _accepts(old, new):
    if old is None or new is None:
        return False
    # A parameter that was required may gain a default.
    new = [p.partition("=")[0] if p.partition("=")[0] in old else p for p in new]
    positional = old[: old.index("*")] if "*" in old else old
    added = [p for p in new if p not in old and p != "*"]
    return (
        new[: len(positional)] == positional
        and set(old) - {"*"} <= set(new)
        and all("=" in p or p.startswith("**") for p in added)
    )


def summary(value):
    documented = callable(value) or isinstance(value, property | cached_property)
    text = (value.__doc__ or "") if documented else f"`{value!r}`"
    return arguments.plain(text.split("\n\n")[0])


def meanings(name, value):
    """Each argument's own explanation, or None. A reference op has that of the fused one."""
    if name.startswith("mf.reference.") and hasattr(mf.ops, short := name.split(".")[-1]):
        value = getattr(mf.ops, short)
    found = arguments.explained(name, value)
    names = [p.strip("*").partition("=")[0] for p in parameters(value) or () if p != "*"]
    return {each: found.get(each) for each in names}


def is_record(value):
    return dataclasses.is_dataclass(value) and parameters(value)[0] == "*"


def entry(name, value):
    written = parameters(value)
    if is_record(value):
        fields = ", ".join(f"`{field[:-1]}`" for field in written[1:])
        return f"- `{name}`: {summary(value)} Fields: {fields}."
    call = "" if written is None else f"({', '.join(written)})"
    return f"- `{name}{call}`" + (f": {summary(value)}" if summary(value) else "")


def flag_entry(p):
    names = " / ".join(p.opts + p.secondary_opts) if is_flag(p) else p.metavar or p.name.upper()
    return f"- `{names}`: {p.help}"


def settings():
    yield from ["", "## Settings", "", SETTINGS, ""]
    for names, text in arguments.entries(mf.training.Recipe, "Attributes").items():
        yield f"- `{names.replace(', ', '`, `')}`: {text}"


def model_options():
    yield from ["", "## Model options", "", OPTIONS]
    for name in sorted(mf.list_models(), key=lambda name: name != "linear"):
        model, defaults = _MODELS[name], mf.models.model_options(name)
        yield from ["", f"### `{name}`", "", summary(model), ""]
        for names, text in arguments.entries(model, "Args").items():
            values = (f"`{key}={shown(defaults.pop(key))}`" for key in names.split(", "))
            yield f"- {', '.join(values)}: {text}"
        if defaults:
            assert defaults.keys() <= mf.models.model_options("linear").keys(), name
            yield f"- `{'`, `'.join(defaults)}`: As in `linear`."
        if departures := arguments.entries(model, "Departures"):
            yield from [
                "",
                "These choices differ from the paper, or are left open by it.",
                "",
            ]
            yield from (f"- *{part}.* {text}" for part, text in departures.items())


def reference():
    lines, section, first = [INTRODUCTION], None, {}
    lines += (f"- `{name}`: {text}" for name, text in sorted(arguments.SHARED.items()))
    for name, value in public():
        package = name.split(".")[1]
        heading = f"mf.{package}" if package in PACKAGES else "mf"
        if heading != section:
            lines += ["", f"## `{heading}`", ""]
            section = heading
        member = name.count(".") - heading.count(".") > 1
        if not member:
            home = first.setdefault(value, name) if callable(value) else name
            repeated = home != name
        if not repeated:
            lines.append("  " * member + entry(name.split(".")[-1], value))
            own = (
                {}
                if package == "reference" and name != "mf.reference.twin"
                else meanings(name, value)
            )
            own = {} if value is mf.training.Recipe else own  # they have a section of their own
            lines += (f"{'  ' * member}  - *{key}*: {text}" for key, text in own.items() if text)
        elif not member:
            lines.append(f"- `{name.split('.')[-1]}`: The same as `{home}`.")
    lines += [*settings(), *model_options()]
    shared = [p for p in commands()["inspect"].params if p.name in LABEL_OPTIONS]
    for name, command in commands().items():
        own = [p for p in command.params if not (is_flag(p) and p.name in LABEL_OPTIONS)]
        lines += ["", f"## `mlic-fast {name}`", "", " ".join(command.help.split()), ""]
        lines += map(flag_entry, own)
        if len(own) < len(command.params):
            lines.append("- The [label file flags](#label-file-flags).")
    lines += ["", "## Label file flags", "", *map(flag_entry, shared)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    REFERENCE.write_text(reference(), "utf-8")
    if sys.argv[1:] == ["--release"]:
        if RELEASED.exists() and (broken := breaks(json.loads(RELEASED.read_text()), surface())):
            sys.exit(f"this release would break {', '.join(broken)}")
        rows = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in surface().items())
        RELEASED.write_text(f"{{\n{rows}\n}}\n")
