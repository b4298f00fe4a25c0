"""Reading the stack of a thread that is running."""

import gc
import threading
import weakref

from tests.harness import PATIENCE, Gate, spawn_until
from torch_threadsafe_compile._mechanisms import fair_lock

from .support import fresh


def look_while_a_collection_lets_the_thread_return(threshold):
    """Python 3.11 may collect inside `frame.f_back`, and a finalizer may hand over the GIL."""
    deep, idents = Gate(), []

    def descend(depth):
        idents.append(threading.get_ident())
        return descend(depth - 1) if depth else deep.park()

    def let_it_end(phase, _info):
        if phase == "start" and threading.get_ident() == me and not thread.done():
            deep.open()
            thread.result(PATIENCE)

    me, thread = threading.get_ident(), spawn_until(deep, descend, 600)
    gc.collect(0)
    gc.callbacks.append(let_it_end)
    gc.set_threshold(threshold)
    look = fair_lock._look_at(idents[0])
    gc.callbacks.remove(let_it_end)
    deep.open()
    return look


@fresh
def test_a_thread_may_return_during_a_collection_while_its_stack_is_read():
    for threshold in range(100, 108):  # so that each allocation of the loop gets to start one
        look = look_while_a_collection_lets_the_thread_return(threshold)
        assert sum(code.co_name == "descend" for code, _line in look.stack) == 601
        assert gc.isenabled()


@fresh
def test_a_look_leaves_nothing_of_the_thread_to_the_collector():
    def hold(local):
        idents.append(threading.get_ident())
        held.append(weakref.ref(local))
        gate.park()

    gc.disable()
    gate, idents, held = Gate(), [], []
    thread = spawn_until(gate, lambda: hold(threading.Event()))
    fair_lock._look_at(idents[0])
    gate.open()
    thread.result(PATIENCE)
    assert held[0]() is None
