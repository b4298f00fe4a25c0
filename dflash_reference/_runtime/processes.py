"""The processes that torchrun started. One thread of each calls these, all in the same order."""

import contextlib
import datetime
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import RunError, one_line
from .._launch import Launch
from .pulse import wait_until

T = TypeVar("T")

# For a process that is still loading. A dead one closes its sockets, and a stalled one is watched.
_PATIENCE = datetime.timedelta(hours=6)


class PeerLost(RunError, ConnectionError):
    pass


class Processes:
    """Host values travel by Gloo, so that no thread waits for a GPU. Alone, nothing travels."""

    def __init__(self, launch: Launch | None = None) -> None:
        self.launch = launch or Launch()
        self._host: Any = None
        self._gpus: Any = None
        self._is_in_flight = False

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        if self.launch.size > 1:
            with _reaching_peers():
                # It stays: under torchrun, a second default group would find the first's addresses.
                if not dist.is_initialized():
                    dist.init_process_group("gloo", timeout=_PATIENCE)
                self._host = dist.new_group(backend="gloo", timeout=_PATIENCE)
        try:
            yield
        finally:
            if self._host and not self._is_in_flight:  # or this would wait for the others
                dist.destroy_process_group(self._host)
                self._host = None

    def use_nccl(self, is_possible_here: bool) -> None:
        """Gloo carries the gradients unless every process has GPUs of its own."""
        if self._host and all(self.gather(is_possible_here and dist.is_nccl_available())):
            self._gpus = dist.new_group(backend="nccl", timeout=_PATIENCE)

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

    def add_up(self, number: float, tensors: Sequence[Tensor], device: torch.device) -> float:
        """Sum the tensors in place, by way of `device`, and return the numbers' sum.

        The number goes first, which shows a dead process before a GPU starts to wait for it.
        """
        total = torch.tensor(number, dtype=torch.float64)
        self._complete(dist.all_reduce(total, group=self._host, async_op=True))
        for tensor in tensors:
            staged = tensor.to(device if self._gpus else "cpu")
            if self._gpus:
                dist.all_reduce(staged, group=self._gpus)
            else:
                self._complete(dist.all_reduce(staged, group=self._host, async_op=True))
            tensor.copy_(staged)
        return float(total)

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


@contextlib.contextmanager
def _reaching_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLost(
            f"another process of this run has ended, or cannot be reached ({one_line(error)}). "
            "Remedy: see that process's output, then start all of them again"
        ) from error
