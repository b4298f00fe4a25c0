"""This process's place among those that torchrun started."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # on this machine
    local_size: int = 1

    @classmethod
    def of_this_process(cls) -> "Launch":
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            return cls()
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
        return cls(*map(int, map(os.environ.get, names, map(str, cls()))))

    @property
    def is_leader(self) -> bool:
        """Whether this is the one process that reads and writes the run's folder."""
        return self.rank == 0
