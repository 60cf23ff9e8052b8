"""Output survives cp1252, which Windows uses when it is redirected."""

import io
import runpy
import sys
from types import SimpleNamespace

from support import ROOT, as_main


def test_an_experiment_prints_greek_letters_under_cp1252(monkeypatch):
    experiment = SimpleNamespace(__doc__="TD(λ)", main=lambda path: print("γ ≈ 0.9 ± 0.1"))
    monkeypatch.setitem(sys.modules, "experiments.td", experiment)
    output = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", output)
    program = str(ROOT / "experiments/__main__.py")
    as_main(lambda: runpy.run_path(program, run_name="__main__"), ["td"])
    lines = output.buffer.getvalue().decode("cp1252").splitlines()
    assert lines[:2] == [r"td: TD(\u03bb)", r"\u03b3 \u2248 0.9 ± 0.1"]
