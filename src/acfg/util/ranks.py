"""Communication between the processes (ranks) that torchrun starts. Without torchrun, a process is rank 0 of 1."""

import heapq
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any, TypeVar

Item = TypeVar("Item")
TICK_SECONDS = 0.1
TIMEOUT_SECONDS = 600  # after this much silence a rank counts as dead; ACFG_RANK_TIMEOUT overrides it


def is_launched() -> bool:
    # Slurm's containers set RANK, WORLD_SIZE and MASTER_ADDR for every job, but only torchrun sets this.
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_lead() -> bool:
    return not is_launched() or os.environ["RANK"] == "0"


def local_rank() -> int | None:
    return int(os.environ["LOCAL_RANK"]) if is_launched() else None


class Ranks:
    rank, size = 0, 1

    def gather(self, items: Iterable[Item]) -> Iterator[Item]:
        """Iterate over this rank's `items`, and yield the items of all ranks as they come, until all have finished."""
        return iter(items)

    def exchange(self, value: Item) -> list[Item]:
        """Return every rank's value, in rank order. It waits until all ranks have called it."""
        values = dict(self.gather([(self.rank, value)]))
        return [values[rank] for rank in range(self.size)]

    def share(self, costs: Sequence[int]) -> list[int]:
        """Divide work among the ranks, and return this rank's indices in ascending order.

        The most expensive remaining piece always goes to the rank with the least work.
        """
        loads, mine = [(0, rank) for rank in range(self.size)], []
        for index in sorted(range(len(costs)), key=lambda i: -costs[i]):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + costs[index], rank))
            if rank == self.rank:
                mine.append(index)
        return sorted(mine)


ALONE = Ranks()


class _Connected(Ranks):
    """Ranks under torchrun. A thread exchanges messages at every tick, so a dead rank is noticed even in long work."""

    def __init__(self) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.outbox: SimpleQueue[list[Any]] = SimpleQueue()  # an item in a list, or [] for the end of a gather
        self.inbox: SimpleQueue[list[Any]] = SimpleQueue()
        self.leaving = Event()

    def gather(self, items: Iterable[Item]) -> Iterator[Item]:
        working = self.size

        def receive(wait: bool) -> Iterator[Item]:
            nonlocal working
            while working and (wait or not self.inbox.empty()):
                message = self.inbox.get()
                if not message:
                    working -= 1
                yield from message

        for item in items:
            self.outbox.put([item])
            yield from receive(wait=False)
        self.outbox.put([])
        yield from receive(wait=True)

    def exchange_messages(self) -> None:
        import torch.distributed as dist

        while True:
            received: list[Any] = [None] * self.size
            leaving = self.leaving.is_set()
            try:
                dist.all_gather_object(received, (leaving, [self.outbox.get() for _ in range(self.outbox.qsize())]))
            except RuntimeError:
                message = f"acfg: rank {self.rank} lost another rank, so the job ends. `acfg eval` resumes if run again"
                print(message, file=sys.stderr, flush=True)
                os._exit(1)  # do not wait for a forward pass: all finished answers are already written
            for message in (message for _, messages in received for message in messages):
                self.inbox.put(message)
            if all(left for left, _ in received):
                return
            time.sleep(TICK_SECONDS)


@contextmanager
def connect() -> Iterator[Ranks]:
    """Connect to the other ranks, if torchrun started this process."""
    if not is_launched():
        yield ALONE
        return
    import torch
    import torch.distributed as dist

    backend = "gloo"
    if dist.is_nccl_available() and (local := local_rank() or 0) < torch.cuda.device_count():
        torch.cuda.set_device(local)
        backend = "cpu:gloo,cuda:nccl"
    timeout = timedelta(seconds=float(os.environ.get("ACFG_RANK_TIMEOUT", TIMEOUT_SECONDS)))
    try:
        dist.init_process_group(backend, timeout=timeout)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise ValueError(
            f"the ranks could not reach each other (GLOO_SOCKET_IFNAME selects the network interface): {cause}"
        ) from None
    ranks = _Connected()
    (thread := Thread(target=ranks.exchange_messages, daemon=True)).start()
    yield ranks  # no cleanup after an error: the other ranks notice when this process ends
    ranks.leaving.set()
    thread.join()
    dist.destroy_process_group()
