"""The doctor and the stress suite, as users get them: from a wheel, outside the checkout."""

import contextlib
import json
import os

import pytest

from tests.harness import in_fresh_process
from torch_threadsafe_compile._patches import PATCHES
from torch_threadsafe_compile._proof import doctor, doctor_text, races

DOCTOR = ("-m", "torch_threadsafe_compile", "doctor")
SKIP = "TORCH_THREADSAFE_COMPILE_SKIP"


def test_the_doctor_finds_no_fault_with_the_library(installed_wheel, tmp_path):
    (tmp_path / "profile.py").write_text("raise SystemExit('the user\\'s own script ran')")
    environment = {"TORCH_THREADSAFE_COMPILE": "1"}
    result = installed_wheel.run(*DOCTOR, "--json", env=environment, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "torch_threadsafe_compile" not in result.stderr
    findings = json.loads(result.stdout)
    assert list(findings["patches"]) == [patch.name for patch in PATCHES]
    assert {*findings["probes"], *findings["left_out"]} == {race.name for race in races.all_races()}
    for name, probe in findings["probes"].items():
        is_needed = findings["patches"][probe["patch"]]["state"] == "applied"
        assert probe["stock"]["ok"] != is_needed, name
        assert probe["library"]["ok"], name

    lines = [" ".join(line.split()) for line in doctor_text.render(findings).splitlines()]
    assert f"torch {findings['versions']['torch']}" in lines
    assert "warm_call_beside_force_eager ran eagerly ok" in lines
    assert any("second and first collided on the default dtype" in line for line in lines)
    assert any(line.startswith("overlapping_exports: ") and " waited " in line for line in lines)
    assert any(line.endswith("on stock torch, and 0 with the library.") for line in lines)

    findings["patches"]["stance"] = {"state": "untested", "reason": ""}
    findings["probes"]["warm_call_beside_force_eager"]["library"] |= {
        "ok": False,
        "failure": "Trace",
    }
    text = doctor_text.render(findings)
    assert "TORCH_THREADSAFE_COMPILE_ALLOW_UNTESTED=1" in text
    assert "patch stance" not in text


def run_doctor(environment, names, output):
    """This process starts a fork server of its own, which gets the environment."""

    os.environ.update(environment)
    chosen = [race for race in races.all_races() if race.name in names]
    races.all_races = lambda: chosen
    with (
        output.open("w") as file,
        contextlib.redirect_stdout(file),
        contextlib.redirect_stderr(file),
    ):
        return doctor.main(as_json=False)


@pytest.mark.parametrize(
    ("environment", "exit_code", "expected"),
    [
        ({SKIP: "stance"}, 1, ["FAULT: ran eagerly", "remains; patch stance", f"{SKIP} leaves"]),
        ({SKIP: "stances"}, 2, [f"doctor: {SKIP}: there is no patch named 'stances'"]),
        ({"TORCHDYNAMO_DISABLE": "1"}, 2, ["torch.compile does nothing here"]),
    ],
)
def test_the_doctor_says_what_is_wrong(environment, exit_code, expected, tmp_path):
    output = tmp_path / "output"
    names = ["warm_call_beside_force_eager"]
    assert in_fresh_process(run_doctor, environment, names, output) == exit_code
    assert [text for text in expected if text not in output.read_text()] == []


def test_the_stress_suite_tells_the_outcomes_apart(installed_wheel):
    """The added race stands for one that torch has fixed, since those differ by release."""
    names = (
        "python_draws_beside_dynamo or force_eager or fixed_in_any_torch or cuda_draws_beside_dy"
    )
    (installed_wheel.folder / "extra_race.py").write_text(
        "from torch_threadsafe_compile._proof.races import race\n"
        "@race('config', 'never')\n"
        "def fixed_in_any_torch(): pass\n"
    )
    result = installed_wheel.run(
        *("-m", "pytest", "--pyargs", "torch_threadsafe_compile.stress", "-n", "2"),
        *("-p", "extra_race", "-k", names, "-W", "error::pytest.PytestAssertRewriteWarning"),
        env={SKIP: "stance", "TORCH_THREADSAFE_COMPILE": "1", "CUDA_VISIBLE_DEVICES": ""},
    )
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.returncode == 1, result.stdout + result.stderr
    assert "1 failed, 1 passed, 1 skipped, 1 fixed in this torch" in lines[-1]
    assert "python_draws_beside_dynamo drew the same random numbers twice ok" in lines
    assert "warm_call_beside_force_eager ran eagerly FAULT: ran eagerly" in lines
    assert "fixed_in_any_torch ok: fixed in this torch ok" in lines
    assert "patch stance is skipped" in result.stdout
