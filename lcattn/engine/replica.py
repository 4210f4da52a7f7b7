"""One copy of the model with its cache and its queue. Data parallelism has several."""

from collections.abc import Iterable, Sequence
from typing import Any

from lcattn import distributed
from lcattn.engine.cache.offload import Offloader
from lcattn.engine.cache.tiers import Tiers
from lcattn.engine.memory.prediction import MemoryPlan
from lcattn.engine.memory.sizing import MemoryPlanner
from lcattn.engine.request import Request
from lcattn.engine.runner.model_runner import ModelRunner
from lcattn.engine.runner.pending import PendingOutput, from_json, to_json
from lcattn.engine.runner.transfers import Transfers
from lcattn.engine.scheduler.batch import ScheduledBatch, StepOutput
from lcattn.engine.scheduler.scheduler import Scheduler
from lcattn.engine.speculation.drafters import proposers
from lcattn.models.decoder import Decoder


class Replica:
    """Every process schedules every replica. Only those that hold its devices have its runner."""

    def __init__(
        self,
        planner: MemoryPlanner,
        memory: MemoryPlan,
        model: Decoder | None,
        head: Any,
        tiers: Tiers,
    ) -> None:
        self.planner, self.memory, self._tiers = planner, memory, tiers
        self.runner = None if model is None else ModelRunner(model, head, memory)
        # A replica has no runner only among several processes, which keep nothing off the device.
        self.transfers: Any = None if self.runner is None else Transfers(self.runner)
        self.scheduler = self._new_scheduler()
        # The steps whose results have not been read, oldest first. None is a step with no work.
        self.in_flight: list[tuple[ScheduledBatch, PendingOutput | None] | None] = [None]

    def add(self, requests: Sequence[Request]) -> None:
        self.scheduler.add(requests)
        if self.runner is not None:
            self.runner.expect(requests)

    def grow(self, memory: MemoryPlan) -> None:
        self.memory = memory
        if self.runner is not None:
            self.runner.allocate(memory, keep=True)
        self.scheduler.grow(memory)

    def offload(self) -> None:
        """Moves the documents that no request holds to the host tier."""
        cache = self.scheduler.cache
        if self._tiers.max_host_bytes:
            cache.offloader.begin_step()
            cache.evict_idle()
            cache.offloader.save_evicted()
            self.transfers.wait()

    def restart(self, memory: MemoryPlan, requests: Iterable[Request]) -> None:
        """Starts from an empty cache, with `requests` in the queue."""
        self.memory, self.in_flight = memory, [None]
        if self.runner is not None:
            self.runner.allocate(memory, keep=False)
        self.scheduler = self._new_scheduler()
        self.scheduler.add(requests)

    def schedule(self) -> ScheduledBatch | None:
        """The step after the one that is running, unless that has no work or is in flight too."""
        if len(self.in_flight) == 2:
            return None
        if (batch := self.scheduler.schedule()).is_empty:
            self.in_flight.append(None)
        return None if batch.is_empty else batch

    def wait(self) -> StepOutput | None:
        """The results of the oldest step, if this process ran it."""
        _, pending = self.in_flight[0] or (None, None)
        return None if pending is None else pending.wait()

    def finish_step(self, output: StepOutput | None) -> list[Request]:
        """Returns the requests that got a token or ended."""
        if (step := self.in_flight.pop(0)) is None:
            return []
        batch, _ = step
        assert output is not None
        if self.runner is None:  # A constraint must fail here if it did where the step ran.
            for request in (running.request for running in filter(None, batch.samplers)):
                if request.constraint is not None and not request.finished:
                    request.constraint.allowed_after(request.tokens)
        changed = self.scheduler.update(batch, output)
        if self.runner is not None and self.memory.config.state_bytes:
            self.runner.keep_accepted_states(batch)
        return changed

    def _new_scheduler(self) -> Scheduler:
        offloader = Offloader(self._tiers, self.transfers)
        return Scheduler(self.memory, offloader, proposers(self.memory.config, self.runner))


def wait_for_all(replicas: Sequence[Replica]) -> list[StepOutput | None]:
    """The results of each replica's oldest step, from whichever process ran it."""
    outputs = [replica.wait() for replica in replicas]
    if all(replica.runner is not None for replica in replicas):
        return outputs
    by_process = distributed.from_all([output and to_json(output) for output in outputs])
    found = (next(filter(None, copies), None) for copies in zip(*by_process, strict=True))
    return [content and from_json(content) for content in found]
