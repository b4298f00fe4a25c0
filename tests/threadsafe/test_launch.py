"""The ways to turn the library on without calling it, from a wheel outside the checkout."""

import os
import signal
import subprocess
import textwrap

import pytest
import torch

import torch_threadsafe_compile as library
from torch_threadsafe_compile._environment import ALLOW_UNTESTED, SKIP, SWITCH
from torch_threadsafe_compile._proof.interleaving import PATIENCE

from .conftest import Venv
from .support import fresh, states

RUN = ("-m", "torch_threadsafe_compile", "run")
NO_AUTOLOAD = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
STATE = "import torch_threadsafe_compile as t; print(t.status()['stance']['state'])"

SELF_PORTRAIT = """
    import atexit, pickle, sys, threading

    class Own:
        pass

    def outlive():
        threading.main_thread().join()
        print("thread")

    print(sys.argv, sys.orig_argv[1:], sys.path, sys.flags, sys.warnoptions, sorted(globals()))
    print(__file__, __spec__ and __spec__.name, type(pickle.loads(pickle.dumps(Own()))), input())
    atexit.register(print, "atexit")
    threading.Thread(target=outlive).start()
    if "fail" in sys.argv:
        raise ValueError("the program's own")
    sys.exit(3)
"""

# It never names the library. Without it, the module is drawn into the other thread's trace.
RACE = """
    import threading

    def race(name):
        import torch

        reached, done = threading.Event(), threading.Event()

        def parked(x):
            reached.set()
            done.wait()
            return x

        threading.Thread(target=torch.fx.symbolic_trace, args=[parked]).start()
        reached.wait()
        try:
            torch.nn.ReLU()(torch.ones(1))
            print(name, "is isolated")
        except NameError as error:
            print(name, error)
        finally:
            done.set()
"""


def write(path, *sources):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(map(textwrap.dedent, sources)))
    return path


def outcome(result):
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize(
    ("options", "program", "code"),
    [
        ([], ["tools/portrait.py", "-h", "--", "-m", "run", "", "--json"], 3),
        (["-W", "error", "-B"], ["-m", "tools.portrait", "--help", "fail"], 1),
        ([], ["tools/missing.py"], 2),
    ],
)
def test_run_is_the_same_as_python(installed_wheel, tmp_path, options, program, code):
    write(tmp_path / "tools/portrait.py", SELF_PORTRAIT)
    plain, ours = (
        outcome(installed_wheel.run(*options, *command, *program, cwd=tmp_path, input="typed\n"))
        for command in ((), RUN)
    )
    assert ours == plain
    assert ours[0] == code


@pytest.mark.parametrize(
    "spelling", [["-Om", "torch_threadsafe_compile"], ["-Omtorch_threadsafe_compile"]]
)
def test_run_keeps_an_option_that_is_joined_to_m(installed_wheel, spelling):
    result = installed_wheel.run(*spelling, "run", "-c", f"print(__debug__); {STATE}")
    assert outcome(result) == (0, "False\npending\n", "")


def test_a_signal_to_run_reaches_the_program(installed_wheel):
    program = "import os; print(os.getpid(), flush=True); input()"
    with subprocess.Popen(
        [installed_wheel.python, *RUN, "-c", program],
        env=installed_wheel.environment(),
        cwd=installed_wheel.folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
        assert process.wait(PATIENCE) == -signal.SIGTERM


@pytest.mark.parametrize(
    ("program", "env", "complaint"),
    [([], {}, "name a script"), (["-c", "print(1)"], {SKIP: "stances"}, f"{SKIP}: there is no")],
)
def test_run_says_what_is_wrong(installed_wheel, program, env, complaint):
    result = installed_wheel.run(*RUN, *program, env=env)
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr
    assert "Traceback" not in result.stderr


def test_run_covers_torchrun_and_spawned_workers_through_the_variable(installed_wheel, tmp_path):
    main = f"""
        import multiprocessing

        def work():
            {STATE}

        if __name__ == "__main__":
            race("rank")
            worker = multiprocessing.get_context("spawn").Process(target=work)
            worker.start()
            worker.join()
    """
    script = write(tmp_path / "train.py", RACE, main)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    result = installed_wheel.run(*RUN, *torchrun, script, env=NO_AUTOLOAD)
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == ["pending", "rank is isolated"]
    assert "torch_threadsafe_compile" not in result.stderr


def test_installing_patches_nothing_and_imports_nothing_of_the_package(installed_wheel, tmp_path):
    check = "race('main')\nimport sys\nassert 'torch_threadsafe_compile' not in sys.modules"
    result = installed_wheel.run(write(tmp_path / "train.py", RACE, check))
    assert outcome(result) == (0, "main module is not installed as a submodule\n", "")


@pytest.mark.parametrize(
    ("value", "state"),
    [("1", "pending"), ("True", "pending"), *((off, "disabled") for off in ("", "0", "false"))],
)
def test_the_variable_acts_in_silence_as_python_starts(installed_wheel, value, state):
    result = installed_wheel.run("-c", STATE, env={SWITCH: value})
    assert outcome(result) == (0, f"{state}\n", "")


def test_a_wrong_value_is_told_once_and_stops_only_programs_that_use_torch(installed_wheel):
    program = """
        from importlib.metadata import entry_points
        print("ran")
        entry_points(group="torch.backends")["torch_threadsafe_compile"].load()()  # as torch does
    """
    result = installed_wheel.run("-c", textwrap.dedent(program), env={SWITCH: "ture"})
    complaint = f"{SWITCH}='ture' means neither on nor off. Set it to 1 or 0."
    assert (result.returncode, result.stdout) == (1, "ran\n")
    assert result.stderr.startswith(
        f"torch_threadsafe_compile: `import torch` will fail. {complaint}\nTraceback"
    )
    assert f"ValueError: {complaint}" in result.stderr


def test_the_ways_compose_with_a_pair_of_calls(installed_wheel):
    program = f"""
        import torch_threadsafe_compile.auto
        import torch_threadsafe_compile as library
        library.enable()
        library.disable()
        {STATE}
        library.disable()
        {STATE}
    """
    result = installed_wheel.run(*RUN, "-c", textwrap.dedent(program), env={SWITCH: "1"})
    assert outcome(result) == (0, "pending\ndisabled\n", "")


@fresh
def test_disable_takes_back_its_own_enable_though_auto_came_later():
    library.enable(skip=["stance"])
    import torch_threadsafe_compile.auto  # noqa: F401

    library.disable()
    assert library.status()["stance"]["state"] == "applied"


def test_a_target_install_starts_with_torch_or_run_refuses(installed_wheel, tmp_path):
    bare = Venv(tmp_path / "venv").create()
    env = {"PYTHONPATH": str(installed_wheel.site_packages)}  # its .pth files are then not read
    script = write(tmp_path / "train.py", RACE, "race('main')")
    # Any patch that cannot apply in the middle of `import torch` would warn.
    assert outcome(bare.run(*RUN, script, env=env)) == (0, "main is isolated\n", "")
    refused = bare.run(*RUN, script, env=env | NO_AUTOLOAD)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert f"{SWITCH} has no effect in this Python" in refused.stderr


def test_the_wheel_is_marked_as_typed(installed_wheel):
    assert (installed_wheel.site_packages / "torch_threadsafe_compile/py.typed").is_file()


@fresh
def test_the_environment_adds_to_the_arguments():
    torch.version.__version__ = ".".join(torch.__version__.split(".")[:2]) + ".0.dev20990101"
    with pytest.raises(library.UnsupportedPatchError, match=f"{ALLOW_UNTESTED}=1"):
        library.enable(strict=True)
    os.environ.update({ALLOW_UNTESTED: "1", SKIP: "stance, config,"})
    with library.enabled(strict=True, skip=["fx_math"]):
        skipped = {name for name, patch in library.status().items() if patch["state"] == "skipped"}
        assert skipped == {"stance", "config", "fx_math"}
        assert SKIP in library.status()["stance"]["reason"]
    for variable, wrong in {ALLOW_UNTESTED: "maybe", SKIP: "stances"}.items():
        os.environ[variable] = wrong
        with pytest.raises(ValueError, match=f"^{variable}.*'{wrong}'"):
            library.enable()
    assert states() == {"disabled"}


def test_run_tells_how_to_start_a_command(installed_wheel):
    result = installed_wheel.run(*RUN, "sh", "train.sh")
    assert result.returncode == 2
    assert "TORCH_THREADSAFE_COMPILE=1 sh ..." in result.stderr
