"""What a user's function says, free of comments and layout, and which names it reads and writes."""

import ast
import linecache
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

ONWARD = f"{Path(__file__).parents[1]}{os.sep}"
_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"), ONWARD, "<frozen")
_MUTATORS = {"append", "extend", "add", "update", "setdefault", "pop", "insert", "clear", "put"}


class Reading(NamedTuple):
    text: str
    names: frozenset[str]  # every global, attribute and string, any of which may be a key into the settings
    written: frozenset[str]  # counters and caches: "name" for a variable from outside, ".name" for an attribute


def is_users(thing: CodeType | type | ModuleType) -> bool:
    if isinstance(thing, CodeType):
        return not thing.co_filename.startswith(_LIBRARIES)
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    module = thing if isinstance(thing, ModuleType) else sys.modules.get(name)
    place = getattr(module, "__dict__", {}).get("__file__") or next(iter(getattr(module, "__path__", ())), None)
    return name == "__main__" or (isinstance(place, str) and os.sep in place and not place.startswith(_LIBRARIES))


def read(code: CodeType) -> Reading:
    inner = list(_nested(code))
    names = {name for part in inner for name in (*part.co_names, *part.co_consts) if isinstance(name, str)}
    linecache.checkcache(code.co_filename)
    definitions = _definitions("".join(linecache.getlines(code.co_filename)))
    nodes = definitions.get((code.co_firstlineno, code.co_name))
    if not nodes:  # typed at a prompt: the bytecode says the same, though only to this version of Python
        constants = [[_constant(c) for c in part.co_consts if not isinstance(c, CodeType)] for part in inner]
        return Reading(repr([(p.co_code, p.co_names) for p in inner] + constants), frozenset(names), frozenset())
    local = {name for part in inner for name in (*part.co_varnames, *part.co_cellvars)}
    written = {name for node in nodes for part in ast.walk(node) for name in _written(part, local)}
    return Reading("\n".join(map(ast.unparse, nodes)), frozenset(names), frozenset(written))


def _constant(value: object) -> object:
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(part for const in code.co_consts if isinstance(const, CodeType) for part in _nested(const))]


@lru_cache(maxsize=64)
def _definitions(text: str) -> dict[tuple[int, str], list[ast.AST]]:
    found: dict[tuple[int, str], list[ast.AST]] = {}
    try:
        tree = ast.parse(text)
    except SyntaxError:  # the file is being edited
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found.setdefault((node.lineno, "<lambda>"), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            if ast.get_docstring(node) is not None:
                node.body = node.body[1:] or [ast.Pass()]
            found[(node.decorator_list[0] if node.decorator_list else node).lineno, node.name] = [node]
    return found


def _written(node: ast.AST, local: set[str]) -> Iterator[str]:
    """The outer variables and the attributes of `self` that a node assigns to or grows."""
    target: ast.AST | None = None
    if isinstance(node, ast.Global | ast.Nonlocal):
        yield from node.names
    elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        target = node
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATORS:
        target = node.func.value
    while isinstance(target, ast.Subscript):
        target = target.value
    if isinstance(target, ast.Name) and target.id not in local:
        yield target.id
    elif isinstance(target, ast.Attribute) and getattr(target.value, "id", "") not in local - {"self", "model"}:
        yield f".{target.attr}"
