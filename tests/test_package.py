"""The installed form, built in each way that pip knows, and used outside the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from support import ROOT, flags, short

from tools.scripts import SCRIPTS

PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def call(*words):
    env = {**os.environ, "PYTHONPATH": str(Path("site").resolve())}
    done = subprocess.run(list(map(str, words)), env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def source():
    """A copy of the checkout, in which a user has left a file of their own."""
    litter = shutil.ignore_patterns(".*", "__pycache__", "runs", "build", "dist", "*-info")
    shutil.copytree(ROOT, "source", ignore=litter)
    Path("source/my_notes.py").write_text("")
    return Path("source")


def files_under(root, *folders):
    paths = (path for folder in folders for path in (root / folder).rglob("*"))
    return {path.relative_to(root).as_posix() for path in paths if path.is_file()}


def test_the_wheel_holds_the_scripts_and_every_subpackage_and_no_stray_file(source):
    (source / "tools/new").mkdir()
    (source / "tools/new/__init__.py").write_text("")
    call(*PIP, "wheel", *OFFLINE, "./source")
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    scripts = {f"{name}.py" for name in SCRIPTS if (ROOT / f"{name}.py").exists()}
    assert held == {f"chalkrl/{name}" for name in scripts | files_under(source, "tools", "extras")}


def test_the_sdist_holds_what_the_tests_read(source):
    wanted = files_under(source, "benchmarks", "docs", "experiments", "extras", "tests", "tools")
    wanted |= {path.name for path in source.glob("*.md")} | {"Makefile", "ppo.py"}
    build = "import os, setuptools.build_meta as b; os.chdir('source'); b.build_sdist('..')"
    call(sys.executable, "-c", build)
    with tarfile.open(next(Path().glob("*.tar.gz"))) as sdist:
        held = {name.partition("/")[2] for name in sdist.getnames()}
    assert wanted - held == set() and "my_notes.py" not in held


def test_an_editable_install_imports_from_the_checkout(source):
    call(*PIP, "install", *OFFLINE, "--target", "site", "--editable", "./source")
    program = "import site; site.addsitedir('site'); import chalkrl.tools as t; print(t.__file__)"
    found = call(sys.executable, "-S", "-c", program)
    assert Path(found.strip()).samefile(source / "tools/__init__.py")


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_the_installed_package(source, form):
    if form == "wheel":
        call(*PIP, "wheel", *OFFLINE, "./source")
        (package,) = Path().glob("*.whl")
    else:
        git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            call(*git, *words)
        package = "git+" + Path("source").resolve().as_uri()
    call(*PIP, "install", *OFFLINE, "--target", "site", package)
    shutil.move(source, "elsewhere")
    assert {p.name.partition("-")[0] for p in Path("site").iterdir()} == {"bin", "chalkrl"}

    chalkrl = shutil.which("chalkrl", path="site/bin")
    call(chalkrl, "ppo", *flags(short("ppo")))
    call(chalkrl, "plot", "runs")
    call(chalkrl, "copy", "dqn")
    assert Path("curves.png").exists() and Path("dqn.py").exists()
    if form == "wheel":
        call(chalkrl, "sweep", "q_learning", "--set", "total-timesteps", 500, "--seeds", 1)
        program = "from chalkrl import ppo; print(ppo.__file__, next(ppo.train(ppo.Args()))[1])"
        output = call(sys.executable, "-c", program)
        assert str(Path("site", "chalkrl", "ppo.py")) in output and "'step'" in output
