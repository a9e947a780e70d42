"""`help()` on the API reference gives parameters and results, and examples except for methods."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

(API_REFERENCE,) = (Path(__file__).parents[1] / "docs").rglob("api.md")
DOCUMENTED_PATHS = re.findall(r"^::: (\S+)", API_REFERENCE.read_text("utf-8"), re.M)


def is_from_coalscope(member):
    return getattr(member, "__module__", "").startswith("coalscope")


def iterate_public_members(path, member):
    """Yield (path, member, is_method) for each public function, class and method in `member`."""
    if inspect.ismodule(member):
        defined = [
            name for name, value in vars(member).items() if getattr(value, "__module__", "") == path
        ]
        for name in getattr(member, "__all__", defined):
            if name[0] != "_" and not inspect.ismodule(value := getattr(member, name)):
                yield from iterate_public_members(f"{path}.{name}", value)
    elif inspect.isclass(member):
        if is_from_coalscope(member):
            yield path, member, False
            for name, value in inspect.getmembers(member, inspect.isroutine):
                if name[0] != "_" and is_from_coalscope(value):
                    yield f"{path}.{name}", value, True
    elif callable(member) and is_from_coalscope(member):
        yield path, member, False


def get_section(docstring, title):
    match = re.search(rf"^{title}\n-+\n(.*?)(?=^[\w ]+\n---+\n|\Z)", docstring, re.M | re.S)
    return match[1] if match else ""


def find_omissions(member, is_method):
    """Return the parameters and sections that the docstring of `member` lacks."""
    docstring = inspect.getdoc(member) or ""
    is_class = inspect.isclass(member)
    if is_class and issubclass(member, Exception):
        return [] if member.__doc__ else ["docstring"]
    signature = inspect.signature(member.__init__ if is_class else member)
    entries = get_section(docstring, "Parameters")
    if is_class:
        entries += get_section(docstring, "Attributes")
    if is_method and not entries:  # a short method describes itself in prose
        return [] if docstring else ["docstring"]
    described = re.findall(r"\w+", " ".join(re.findall(r"^\S[^:\n]*", entries, re.M)))
    names = getattr(member, "_fields", signature.parameters)  # a named tuple has no __init__
    omissions = [name for name in names if name not in ["self", *described] and name[0] != "_"]
    has_result = not is_class and signature.return_annotation not in (None, "None")
    if has_result and not (get_section(docstring, "Returns") or get_section(docstring, "Yields")):
        omissions.append("Returns")
    if not is_method and ">>>" not in get_section(docstring, "Examples"):
        omissions.append("Examples")
    return omissions


@pytest.mark.parametrize("path", DOCUMENTED_PATHS)
def test_docstrings_give_parameters_result_and_example(path):
    members = list(iterate_public_members(path, pkgutil.resolve_name(path)))
    assert members
    omissions = {name: find_omissions(member, is_method) for name, member, is_method in members}
    assert {name: lacking for name, lacking in omissions.items() if lacking} == {}
