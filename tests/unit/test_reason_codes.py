"""The manual lists exactly the reason codes that the source has."""

import ast
import re
from pathlib import Path

from nova_uniserver.policy.capabilities import Obstacle
from nova_uniserver.policy.lifecycle import Cause, State
from nova_uniserver.policy.scheduling.budget import EvictionCause
from nova_uniserver.sources.bmc import conditions as bmc_conditions

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "nova_uniserver"
CODE = "[a-z][a-z_-]*"
#: Their values are used as codes.
ENUMS = (Cause, EvictionCause, Obstacle, State)
#: Which positional argument of each is a code.
POSITIONS = {"Reason": 0, "LoopJob": 0, "Condition": 1}
#: These are passed on as the cause of a state, in place of a member of Cause.
DRILLS = ("drill", "drill_ended")


def strings(node):
    """Return the string literals that an expression can have as its value."""
    if isinstance(node, ast.IfExp):
        return strings(node.body) + strings(node.orelse)
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return [node.value] if is_text else []


def parts(node):
    return node.elts if isinstance(node, ast.Tuple) else [node]


def is_named(node, name):
    return isinstance(node, ast.Name) and node.id == name


def code_expressions(node, *, smart):
    """Yield the parts of a node that stand where a code belongs."""
    if isinstance(node, ast.Call):
        yield from (each.value for each in node.keywords if each.arg == "reason")
        name = ast.unparse(node.func).rpartition(".")[2]
        if name in POSITIONS:
            yield from node.args[POSITIONS[name] :][:1]
    elif isinstance(node, ast.Assign):
        for target, value in zip(
            parts(node.targets[0]), parts(node.value), strict=False
        ):
            if is_named(target, "code"):
                yield value
    elif isinstance(node, ast.FunctionDef) and node.name == "code":
        yield from (e.value for e in ast.walk(node) if isinstance(e, ast.Return))
    # SMART's conditions are pairs of a code and a sentence, or entries of `findings`.
    elif smart and len(pair := parts(node)) == 2 and " " in ast.unparse(pair[1]):
        yield pair[0]
    elif smart and isinstance(node, ast.Subscript) and is_named(node.value, "findings"):
        yield node.slice


def codes_in(source, *, smart=False):
    return {
        text
        for node in ast.walk(ast.parse(source))
        for expression in code_expressions(node, smart=smart)
        for text in strings(expression)
        # Nova's exceptions also take a reason, which is a sentence.
        if re.fullmatch(CODE, text)
    }


def codes_in_the_package():
    found = {member.value for each in ENUMS for member in each}
    found |= bmc_conditions.KINDS.keys()
    for path in PACKAGE.rglob("*.py"):
        source = path.read_text()
        found |= codes_in(source, smart=path.name.startswith("smart"))
        if "Kind.STATE," in source:
            found |= {code for code in DRILLS if f'"{code}"' in source}
    return found


def codes_in_the_manual():
    page = (ROOT / "docs/reference/reason-codes.rst").read_text()
    return set(re.findall(rf"^``({CODE})`` ", page, re.MULTILINE))


def test_each_way_to_write_a_code_is_found():
    source = """
report(kind, "text", reason="keyword")
report(kind, "text", reason="either" if late else "or")
reasons.Reason("first_argument", "text")
LoopJob("job", "do it", run)
Condition(Component.PCIE, "condition", "part", False, "detail")
kind, code = Kind.WAITING, "variable"
NoValidHost(reason="A sentence is no code.")
def code(self): return "property"
"""
    assert codes_in(source) == {
        *("keyword", "either", "or"),
        *("first_argument", "job", "condition", "variable", "property"),
    }


def test_the_manual_has_each_code():
    assert codes_in_the_package() - codes_in_the_manual() == set()


def test_the_manual_has_no_code_that_is_gone():
    assert codes_in_the_manual() - codes_in_the_package() == set()
