"""The processes that torchrun started. One thread of each calls these, all in the same order."""

import contextlib
import datetime
import logging
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.copies import REMEDY, random_data
from .._base.errors import RunError, one_line
from .._base.heartbeat import wait_until
from .._base.launch import Launch

_log = logging.getLogger(__name__)

T = TypeVar("T")

# For a process that is still loading. A dead one closes its sockets, and a stalled one is watched.
_TIMEOUT = datetime.timedelta(hours=6)
_JOIN_TIMEOUT = datetime.timedelta(minutes=10)  # before that, a dead one leaves no trace


class PeerLost(RunError, ConnectionError):
    pass


class Processes:
    """Collectives, which a lone process skips. Host values use Gloo and never wait for a GPU."""

    def __init__(self, launch: Launch | None = None) -> None:
        self.launch = launch or Launch()
        self._host: Any = None
        self._gpus: Any = None
        self._is_in_flight = False

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        if self.launch.size > 1:
            _log.info("Waiting for all %d processes", self.launch.size)
            with _reaching_peers():
                if not dist.is_initialized():  # it stays, for a later run in this process
                    rank, size = self.launch.rank, self.launch.size
                    store = _fresh_store(self.launch)
                    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
                self._host = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        try:
            yield
        finally:
            if self._host and not self._is_in_flight:  # or this would wait for the others
                dist.destroy_process_group(self._host)
                self._host = None

    def use_nccl(self, device: torch.device, has_own_gpus: bool) -> None:
        """Send gradients by NCCL in place of Gloo, if every process has GPUs on which it works."""
        is_possible = device.type == "cuda" and has_own_gpus and dist.is_nccl_available()
        if self._host and all(self.gather(is_possible)):
            self._gpus = dist.new_group(backend="nccl", timeout=_TIMEOUT)
            if not all(self.gather(self._sums_rightly(device))):
                _log.warning(
                    "NCCL corrupts data here, so gradients go through the host. %s", REMEDY
                )
                dist.destroy_process_group(self._gpus)
                self._gpus = None

    def _sums_rightly(self, device: torch.device) -> bool:
        own = random_data(2**20, seed=self.launch.rank).float()
        expected = sum(random_data(2**20, rank).float() for rank in range(self.launch.size))
        self.all_reduce([own], device)
        return bool((own == expected).all())

    def finish(self) -> None:
        """Wait until every process is done."""
        self.gather(None)
        if self._gpus:
            dist.destroy_process_group(self._gpus)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.launch.size
        if self._host:
            with _reaching_peers():
                dist.all_gather_object(values, value, self._host)
        return values

    def copy_from_leader(self, tensor: Tensor) -> None:
        if self._host:
            self._complete(dist.broadcast(tensor, 0, self._host, async_op=True))

    def all_reduce(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        """Sum the tensors over all processes in place, by way of `device`."""
        # On the host first, which shows a dead process before a GPU starts to wait for it.
        self._complete(dist.all_reduce(torch.zeros(1), group=self._host, async_op=True))
        for tensor in tensors:
            staged = tensor.to(device if self._gpus else "cpu")
            if self._gpus:
                dist.all_reduce(staged, group=self._gpus)
            else:
                self._complete(dist.all_reduce(staged, group=self._host, async_op=True))
            tensor.copy_(staged)
        if self._gpus:  # no process may leave while the others' GPUs still wait for its part
            torch.cuda.current_stream(device).synchronize()

    def _complete(self, work: Any) -> None:
        def attempt(seconds: float) -> object:
            with contextlib.suppress(RuntimeError):  # a real failure is raised again below
                work.wait(datetime.timedelta(seconds=seconds))
            return work.is_completed()

        self._is_in_flight = True
        wait_until(attempt)
        self._is_in_flight = False
        with _reaching_peers():
            work.wait()


def _fresh_store(launch: Launch) -> Any:
    """Return torchrun's store under a new prefix: after a restart it still has old addresses.

    Machines may count restarts differently, so the leader makes up the prefix, and sends it in
    reply to each process's own made-up name.
    """
    store, _, _ = next(dist.rendezvous("env://", timeout=_JOIN_TIMEOUT))  # type: ignore[attr-defined]
    deadline, name = time.monotonic() + _JOIN_TIMEOUT.total_seconds(), uuid.uuid4().hex
    others = range(1, launch.size)

    def pause() -> None:
        if time.monotonic() > deadline:
            raise RuntimeError(f"not all have started within {_JOIN_TIMEOUT}")
        time.sleep(0.05)

    if launch.is_leader:
        while not store.check([f"{name}/joined/{rank}" for rank in others]):
            for key in (f"dflash/hello/{rank}" for rank in others):
                if store.check([key]):
                    store.set(f"{store.get(key).decode()}/reply", name)
            pause()
    else:
        store.set(f"dflash/hello/{launch.rank}", name)
        while not store.check([f"{name}/reply"]):
            pause()
        name = store.get(f"{name}/reply").decode()
        store.set(f"{name}/joined/{launch.rank}", "")
    return dist.PrefixStore(name, store)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _reaching_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLost(
            f"another process of this run has ended, or cannot be reached ({one_line(error)}). "
            "Remedy: see that process's output, then start all of them again"
        ) from error
