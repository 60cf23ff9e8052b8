"""The manual's commands parse, its examples run, and what it names exists."""

import functools
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
import tyro
from support import ALL, ROOT, as_main, edited_copy, flags, one_line, saved_run, score, short, tool

from benchmarks import __main__ as benchmarks
from benchmarks.returns import read_recipes
from experiments import __main__ as experiments
from tools import cli, training
from tools.scripts import load_script, script_path

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def idle(function):
    """Has the function's flags, and does nothing."""
    return functools.wraps(function)(lambda *args, **kwargs: None)


def parse(line):
    words = shlex.split(line.removesuffix(" --help"), comments=True)
    match words[words.index("python") :] if "python" in words else words:
        case ["chalkrl", name, *rest] if name in ALL:
            with mock.patch.object(training, "gentle_defaults", lambda *_: {}):
                training.parse(load_script(name), rest, name)
        case ["chalkrl", *rest] | ["python", "-m", "tools", *rest]:
            with mock.patch.dict(cli.COMMANDS, {k: idle(f) for k, f in cli.COMMANDS.items()}):
                tool(*rest)
        case ["python", "-m", "experiments", *rest]:
            tyro.cli(idle(experiments.main), args=rest)
        case ["python", "-m", "benchmarks", *rest]:
            as_main(benchmarks.parse, rest)
        case ["python", "-m", "pytest", *rest]:
            assert all((ROOT / word).exists() for word in rest if word.startswith("tests"))
        case ["python", path, *rest]:
            assert script_path(Path(path).stem) == ROOT / path
            tyro.cli(load_script(Path(path).stem).Args, args=rest)
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case other:
            assert other[:2] in (["pip", "install"], ["uv", "venv"], ["uv", "pip"]), line


@each_page
def test_commands_parse(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    assert lines or page.name == "CHANGELOG.md"
    assert not any("'" in line for line in lines)  # Windows's cmd does not know single quotes.
    for line in lines:
        parse(line)


@pytest.mark.parametrize("name", ALL)
def test_the_commands_in_a_scripts_docstring_parse(name):
    lines = re.findall(r"^ +(python .*)", load_script(name).__doc__, re.M)
    assert len(lines) >= 2
    for line in lines:
        parse(line)


def test_the_recipes_parse():
    recipes = read_recipes()
    assert len({recipe.name for recipe in recipes}) == len(recipes) > 0
    for recipe in recipes:
        parse(recipe.command)


@each_page
def test_links_and_named_files_exist(page):
    links = [page.parent / link for link in re.findall(r"\]\(([^)#:]+)[)#]", prose(page))]
    named = re.findall(r"`([\w/]+\.py|(?:tests|benchmarks|docs)/[\w/.]*)`", prose(page))
    files = [ROOT / name for name in named if name != "dueling.py"]  # The reader makes that one.
    assert [path for path in links + files if not path.exists()] == []


@pytest.mark.parametrize("name", ALL)
def test_each_script_has_a_section_whose_functions_and_flags_exist(name):
    title = f"`{script_path(name).relative_to(ROOT).as_posix()}`"
    sections = [section for page in PAGES for section in prose(page).split("\n## ")]
    (section,) = [s for s in sections if s.partition("\n")[0].endswith(title)]
    script, table = load_script(name), section.split("| Step | Function |")[1].split("\n\n")[0]
    functions = re.findall(r"`([A-Za-z][\w.]*)`", table)
    assert functions
    for function in functions:
        assert callable(functools.reduce(getattr, function.split("."), script))
    named = {flag.replace("-", "_") for flag in re.findall(r"`--(?:no-)?([\w-]+)", section)}
    assert named <= set(vars(script.Args()))


def test_the_readmes_excerpt_is_the_real_loop():
    (excerpt,) = blocks(ROOT / "README.md", "python")
    source = re.sub(r"(?m)^ +", "", (ROOT / "dqn.py").read_text(encoding="utf-8"))
    for passage in re.sub(r"(?m)^ +", "", excerpt).split("...\n"):
        assert passage.strip() in source


def test_the_examples_for_your_own_project_run(monkeypatch, capsys):
    corridor, *programs = blocks(ROOT / "docs/own-project.md", "python")
    Path("corridor.py").write_text(corridor)
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    settings = dict(expert="corridor:expert", rounds=1, updates_per_round=50)
    assert score("dagger", env_id="corridor:Corridor-v0", **settings) == -5
    saved_run("ppo", "runs/mine")
    for program in [*programs, *blocks(ROOT / "docs/tools.md", "python")]:
        execute(program)
    assert capsys.readouterr().out.endswith(("[0]\n", "[1]\n"))


def execute(program):
    """A checkout spells the imports without the package."""
    exec(program.replace("from chalkrl import", "import").replace("chalkrl.", ""), {})


def test_the_loops_for_loggers_pass_on_each_report(monkeypatch):
    wandb, optuna, trial = mock.MagicMock(), mock.MagicMock(), mock.MagicMock()
    trial.suggest_float.return_value, trial.should_prune.return_value = 1e-3, False
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setitem(sys.modules, "optuna", optuna)
    for program in blocks(ROOT / "docs/long-runs.md", "python"):
        execute(program)
    assert optuna.create_study().optimize.call_args.args[0](trial) > 20
    assert wandb.init().__enter__().log.call_count == trial.report.call_count == 9


def test_the_dueling_copy_trains_and_exports():
    diffs = [block.splitlines() for block in blocks(ROOT / "docs/your-own-algorithm.md", "diff")]
    edits = ["\n".join(x[1:] for x in diff if x[0] == sign) for diff in diffs for sign in "-+"]
    tool(edited_copy("dqn", "dueling.py", *edits), *flags(short("dqn", run_dir="run")))
    assert "--script" in one_line(tool, "export", "run", "--out", "policy.onnx")
    tool("export", "run", "--script", "dueling.py", "--out", "policy.onnx")
    assert Path("policy.onnx").exists()
