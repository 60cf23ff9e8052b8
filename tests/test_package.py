"""The installed form, from a wheel and from a git URL, used outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, flags, short


def call(*words):
    env = {**os.environ, "PYTHONPATH": str(Path("site").resolve())}
    done = subprocess.run(list(map(str, words)), env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_the_installed_package(form):
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*-info"))
    pip, offline = (
        [sys.executable, "-m", "pip"],
        ["--no-deps", "--no-index", "--no-build-isolation"],
    )
    if form == "wheel":
        call(*pip, "wheel", *offline, "./source")
        (package,) = Path().glob("*.whl")
    else:
        git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            call(*git, *words)
        package = "git+" + Path("source").resolve().as_uri()
    call(*pip, "install", *offline, "--target", "site", package)
    shutil.move("source", "elsewhere")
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
