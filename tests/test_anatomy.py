"""The scripts stand alone, and the helpers that they repeat are the same code."""

import ast
import dataclasses
import re
import sys

import pytest
from support import ALL, ROOT, TABULAR

from tools.scripts import load_script, script_path


def source(name):
    return script_path(name).read_text(encoding="utf-8")


def helpers(name):
    lines = source(name).splitlines()
    return {
        node.name: (ast.dump(node), lines[node.lineno - 1 : node.end_lineno])
        for node in ast.parse(source(name)).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        and node.name not in ("Args", "check_args", "train", "main")
    }


def test_every_script_is_listed():
    files = {*ROOT.glob("*.py"), *ROOT.glob("extras/[a-z]*.py")}
    assert files == {script_path(name) for name in ALL}


def test_helpers_with_one_name_are_one_code():
    first = {}
    for name in ALL:
        for helper, code in helpers(name).items():
            assert first.setdefault(helper, code) == code, f"{helper} differs in {name}"
    assert len({source(name).partition("\nif __name__")[2] for name in ALL}) == 1


@pytest.mark.parametrize("name", ALL)
def test_no_helper_is_unused(name):
    used = {node.id for node in ast.walk(ast.parse(source(name))) if isinstance(node, ast.Name)}
    assert set(helpers(name)) - {"evaluate", "reach", "greedy_return"} <= used


@pytest.mark.parametrize("name", ALL)
def test_imports_are_the_standard_library_and_those_in_the_header(name):
    imported = set(
        re.findall(r"^ *(?:import|from) (\w+)[\w.]*(?: import| as|$)", source(name), re.M)
    )
    declared = set(re.findall(r'"(\w+)>=', source(name).partition('"""')[0]))
    assert imported - sys.stdlib_module_names == declared
    assert declared == {"numpy", "gymnasium", "tyro"} | (set() if name in TABULAR else {"torch"})


@pytest.mark.parametrize("name", ALL)
def test_each_flag_has_help_that_any_terminal_can_print(name):
    for field in dataclasses.fields(load_script(name).Args):
        assert re.search(rf"^    {field.name}: .*  # [ -~]+$", source(name), re.M), field.name


@pytest.mark.parametrize("name", ALL)
def test_each_numbered_step_has_a_comment_of_its_own_in_the_boards_order(name):
    _, docstring, code = source(name).split('"""', 2)
    above, below = code.split("\n# -----")
    assert re.findall(r"# (\d)\. ", above) == re.findall(r"^ +(\d)\. ", docstring, re.M)
    assert not re.search(r"# \d, \d", code) and not re.search(r"# \d\. ", below)


@pytest.mark.parametrize("name", ALL)
def test_the_loop_comes_first(name):
    assert list(re.findall(r"^(?:def|class) (\w+)", source(name), re.M))[:2] == ["Args", "train"]
