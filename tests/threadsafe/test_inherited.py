import threading
import weakref

import torch

from torch_threadsafe_compile._mechanisms import inherited

from .support import fresh


@fresh
def test_a_threads_values_have_ended_when_join_returns():
    """Or the next thread would not find its CUDA graphs idle, and would record its own."""

    class Value: ...

    def work():
        values.append(weakref.ref(state.get()))
        # As torch's own thread-local storage does, which may end some time after `join`.
        kept.append(torch._C._get_obj_in_tls(inherited._KEY))

    state, values, kept = inherited.Inherited(Value), [], []
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert values[0]() is None
