"""Each test needs an interpreter that has not imported the compiler."""

from tests.harness import run_script


def test_a_trace_may_import_a_module_that_traces_as_another_thread_imports_it(tmp_path):
    (tmp_path / "traces_on_import.py").write_text(
        "import __main__\n__main__.importing.park()\nresult = __main__.traced_modules()\n"
    )
    run_script(f"""
        import importlib, sys
        import torch_threadsafe_compile as library
        from tests.harness import Gate, spawn_until
        from torch_threadsafe_compile._proof.races.support import traced_modules

        sys.path.append({str(tmp_path)!r})
        library.enable(strict=True)
        library._mechanisms.fair_lock.STALL_SECONDS, importing = 0.05, Gate()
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
