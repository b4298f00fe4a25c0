"""Each test needs an interpreter that has not imported the compiler."""

import pytest

from tests.harness import run_script

RACE = """
    import _frozen_importlib, importlib, sys
    import torch
    import torch_threadsafe_compile as library
    from tests.harness import Gate, spawn_until
    from tests.threadsafe.support import count_waiting_as_reached

    library.enable(strict=True, skip={skip})
    first, second = Gate(), Gate()
    load, is_deadlock = _frozen_importlib._load_unlocked, _frozen_importlib._ModuleLock.has_deadlock

    def park_inside_dynamo(spec):
        if spec.name.startswith("torch._dynamo."):
            first.park()
        return load(spec)

    def announce_wait(lock):  # Python asks this before it waits for another thread's import
        verdict = is_deadlock(lock)
        second.reached.set()
        return verdict

    assert "torch._dynamo" not in sys.modules
    _frozen_importlib._load_unlocked = park_inside_dynamo
    _frozen_importlib._ModuleLock.has_deadlock = announce_wait
    count_waiting_as_reached(second)
    imports = [
        spawn_until(first, importlib.import_module, "torch._dynamo"),
        spawn_until(second, importlib.import_module, "torch._dynamo.eval_frame"),
    ]
    first.open()
    for future in imports:
        future.result()
    assert library.status()["compile_turn"]["state"] == "applied"
    assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)) == 2
"""


def test_two_threads_enter_the_compilers_imports_at_different_places():
    run_script(RACE.format(skip=[]))
    with pytest.raises(AssertionError, match=r"partially initialized module|deadlock detected"):
        run_script(RACE.format(skip=["first_import"]))


def test_a_trace_may_import_a_module_that_traces_as_another_thread_imports_it(tmp_path):
    (tmp_path / "traces_on_import.py").write_text(
        "import __main__\n__main__.importing.park()\nresult = __main__.traced_modules()\n"
    )
    run_script(f"""
        import importlib, sys
        import torch_threadsafe_compile as library
        from tests.harness import Gate, spawn_until
        from tests.threadsafe.support import traced_modules

        sys.path.append({str(tmp_path)!r})
        library.enable(strict=True)
        library._mechanisms.patient_lock.STALL_SECONDS, importing = 0.05, Gate()
        module = spawn_until(importing, importlib.import_module, "traces_on_import")
        outer = traced_modules(lambda: (importing.open(), __import__("traces_on_import")))
        assert outer == module.result().result == ["first", "second"]
    """)


def test_a_process_may_end_right_after_its_worker():
    result = run_script("""
        import threading
        import torch
        import torch_threadsafe_compile as library

        library.enable(strict=True)
        compiled = torch.compile(lambda x: x + 1, backend="eager")
        for size in (1, 2):
            worker = threading.Thread(target=lambda: print(compiled(torch.ones(size)).sum().item()))
            worker.start()
            worker.join()
    """)
    assert result.stdout.split() == ["2.0", "4.0"]
