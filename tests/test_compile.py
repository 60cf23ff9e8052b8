"""`--compile` and `--bfloat16` change how fast a script computes, and not what."""

import sys
from pathlib import Path

import pytest
import torch
from support import (
    ALL,
    TABULAR,
    edited_copy,
    flags,
    one_line,
    reports,
    saved_run,
    short,
    start,
    tool,
    toy,
)

from tools import compiling, products
from tools.policies import load_policy
from tools.runs import source_digest
from tools.scripts import load_file, script_path
from tools.tracing import Record, tensors_in

BRIEF = {
    "ppo": dict(env_id="Pendulum-v1", total_timesteps=800),
    "a2c_gae": dict(total_timesteps=2100),
    "dqn": dict(total_timesteps=400, target_network_frequency=64),
    "sac": dict(total_timesteps=250, noise_correlation=0.5),
    "bc": dict(num_updates=10),
    "dagger": dict(updates_per_round=5),
    "flow_bc": dict(num_updates=10),
}


def weights(script, folder, *more, **settings):
    tool(script, *flags(settings), *more, "--run-dir", folder)
    return torch.load(f"{folder}/policy.pt", weights_only=True)


def assert_compiles_alike(script, *more, **settings):
    plain = weights(script, "plain", *more, **settings)
    compiled = weights(script, "compiled", *more, "--compile", **settings)
    torch.testing.assert_close(compiled, plain, rtol=1e-3, atol=1e-4)  # A step is 3e-3 or more.
    load_policy("compiled", script=Path(script) if script.endswith(".py") else None)


@pytest.mark.parametrize("name", BRIEF)
def test_compiled_steps_with_the_same_noise_give_the_same_weights(name, monkeypatch):
    calls, call = [], Record.__call__
    monkeypatch.setattr(Record, "__call__", lambda *given: calls.append(1) or call(*given))
    assert_compiles_alike(name, **short(name, **BRIEF[name]))
    assert len(calls) >= 9


def test_wide_layers_compile_alike_through_onednn(monkeypatch):
    calls, product = [], products.product
    monkeypatch.setattr(products, "HAS_AVX512", torch.backends.mkldnn.is_available())
    monkeypatch.setattr(products, "product", lambda a, b: calls.append(a.ndim) or product(a, b))
    wide = dict(hidden=(128, 160), batch_size=128, total_timesteps=150, learning_rate=3e-3)
    assert_compiles_alike("sac", **short("sac", **wide))
    assert set(calls) == ({2, 3} if torch.backends.mkldnn.is_available() else set())


def test_the_scripts_that_are_compiled_without_checks_are_todays():
    assert {name: source_digest(script_path(name)) for name in BRIEF} == compiling.STEADY


@pytest.mark.parametrize(
    "rare", [{}, dict(weight_decay=0.3), dict(amsgrad=True), dict(maximize=True)]
)
def test_the_formula_for_adam_is_torchs_kernel(rare):
    options = dict(beta1=0.9, beta2=0.5, eps=0.01, weight_decay=0, amsgrad=False, maximize=False)
    results = []
    for step in (torch._fused_adam_, compiling.adam_formula):
        torch.manual_seed(0)
        weights, means, squares, peaks = ([x] for x in torch.rand(4, 20))
        for count in torch.arange(1.0, 6):
            state = means, squares, peaks if "amsgrad" in rare else [], [count]
            step(weights, [torch.randn(20)], *state, lr=torch.tensor(0.1), **options | rare)
        results.append(weights)
    torch.testing.assert_close(*results)


def test_masks_and_multidiscrete_actions_compile():
    task = toy("ppo", "Jobs", act="multi") | {"wrappers": "chalkrl.tools.wrappers:ActionMask"}
    assert_compiles_alike("ppo", **short("ppo", **task, total_timesteps=600))


def test_an_edited_script_keeps_its_own_optimiser_and_may_change_a_setting_as_it_runs():
    step = "        # 2. Maximise Σ log π(a|o), on"
    change = f"        policy.sign = 1 if step < 5 else -1\n{step}"
    loss = "return -policy(obs)", "return -policy.sign * policy(obs)"
    edited_copy("bc", "mine.py", step, change, *loss, "weight_decay=0,", "weight_decay=0.5,")
    assert_compiles_alike("mine.py", **short("bc", num_updates=10))


def test_a_compiled_warm_start_holds_the_policy_and_then_lets_it_go():
    saved_run("bc", "clone")
    settings = short("ppo", total_timesteps=1400, num_minibatches=2, learning_rate=3e-3)
    assert_compiles_alike("ppo", "--init-from", "clone", **settings)


def test_a_policy_can_be_saved_before_it_has_trained_as_after_resuming_at_the_end():
    ppo = load_file(script_path("ppo"))
    args = ppo.Args()
    compiling.compile_script(ppo, args)
    ppo.save_policy(Path(), ppo.Policy(ppo.spaces(args), args))
    assert len(torch.load("policy.pt", weights_only=True).probe) == 3


def test_without_a_compiler_there_is_one_line(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    process = start([sys.executable, "-m", "tools", "ppo", "--compile", "--run-dir", "run"])
    assert process.communicate()[1].splitlines() == [
        "--compile needs a C++ compiler: install one, or set CXX to yours"
    ]
    assert process.returncode == 1 and not Path("run").exists()


def test_the_extras_refuse_to_compile():
    assert "--compile" in one_line(tool, "q_learning", "--compile")


@pytest.mark.parametrize("name", [name for name in ALL if name not in TABULAR])
def test_bfloat16_is_what_hidden_layers_compute_in_and_nothing_else_is(name):
    seen, briefly = set(), {"num_updates": 2} if "num_updates" in short(name) else {}
    watch = torch.nn.modules.module.register_module_forward_hook
    with watch(
        lambda layer, _, out: seen.update(
            (type(layer).__name__, x.dtype) for x in tensors_in([out])
        )
    ):
        policy, _ = next(reports(name, **short(name, bfloat16=True) | briefly)[0])
    assert ("LSTM" if name == "history_bc" else "Linear", torch.bfloat16) in seen and (
        "Layers",
        torch.bfloat16,
    ) not in seen
    assert {weight.dtype for weight in policy.parameters()} == {torch.float32}


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_run_in_bfloat16_acts_in_float32_once_loaded(name):
    saved_run(name, bfloat16=True)
    edited_copy(name, "other.py", "import csv", "import csv  # An edit makes it check the probe.")
    for script in (None, "other.py"):
        policy, _ = load_policy("run", script)
        x = torch.randn(9, policy.normalize.size)
        assert policy.net(x).equal(torch.nn.Sequential(*policy.net)(x))
