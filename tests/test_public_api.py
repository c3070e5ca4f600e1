"""Every public callable has real parameter types, and a NumPy docstring that covers them."""

import inspect
import re

import pytest

import ops_committor_xai as ocx


def is_defined_in_package(obj):
    return getattr(obj, "__module__", "").startswith("ops_committor_xai")


def iter_public_callables(name):
    """Yield a public name's object and, for a class, the public methods that we define."""
    obj = getattr(ocx, name)
    yield name, obj
    if inspect.isclass(obj):
        for method_name, method in inspect.getmembers(obj, inspect.isroutine):
            if (
                callable(method)
                and not method_name.startswith("_")
                and is_defined_in_package(method)
            ):
                yield f"{name}.{method_name}", method


def get_public_parameters(obj):
    if inspect.isclass(obj) and issubclass(obj, BaseException):
        return []
    parameters = inspect.signature(obj).parameters.values()
    return [p for p in parameters if p.name != "self" and not p.name.startswith("_")]


def parse_documented_names(docstring):
    """Return the names that head an entry of a Parameters or Attributes section."""
    sections = re.findall(
        r"^(?:Parameters|Attributes)\n-+\n(.*?)(?=^[A-Z][\w ]*\n-+\n|\Z)", docstring, re.M | re.S
    )
    headings = re.findall(r"^(\S[^:\n]*)", "\n".join(sections), re.M)
    return set(re.findall(r"\w+", " ".join(headings)))


@pytest.mark.parametrize("name", ocx.__all__)
def test_public_parameters_are_typed_and_documented(name):
    problems = []
    for label, obj in iter_public_callables(name):
        docstring = inspect.getdoc(obj)
        if not docstring:
            problems.append(f"{label}: no docstring")
        documented_names = parse_documented_names(docstring or "")
        for parameter in get_public_parameters(obj):
            annotation = str(parameter.annotation).replace("typing.", "")
            # JSON objects and forwarded keywords have values of any type.
            annotation = re.sub(r"(dict|Mapping)\[str, Any\]", "", annotation)
            is_untyped = parameter.annotation is parameter.empty or re.search(
                r"\bAny\b", annotation
            )
            if is_untyped and parameter.kind is not parameter.VAR_KEYWORD:
                problems.append(f"{label}: {parameter.name} has no real type")
            if parameter.name not in documented_names:
                problems.append(f"{label}: {parameter.name} is undocumented")
    assert not problems, "\n".join(problems)
