"""One copy of the model with its cache and its queue. Data parallelism has several."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from lcattn import distributed
from lcattn.engine.cache.offload import Offloader
from lcattn.engine.cache.tiers import Tiers
from lcattn.engine.memory.prediction import MemoryPlan
from lcattn.engine.memory.sizing import MemoryPlanner
from lcattn.engine.request import Request
from lcattn.engine.runner.link import Link
from lcattn.engine.runner.model_runner import ModelRunner
from lcattn.engine.runner.pending import PendingOutput, from_json, to_json
from lcattn.engine.runner.transfers import Transfers
from lcattn.engine.scheduler.batch import ScheduledBatch, StepOutput
from lcattn.engine.scheduler.scheduler import Scheduler
from lcattn.engine.speculation.drafters import proposers
from lcattn.models.decoder import Decoder


class Replica:
    """Every process schedules every replica, and has a runner for each stage that it holds."""

    def __init__(
        self,
        planner: MemoryPlanner,
        memory: MemoryPlan,
        models: Sequence[Decoder | None],
        head: Any,
        tiers: Tiers,
    ) -> None:
        """`models` has each stage's part, or None where that lies in other processes."""
        self.planner, self.memory, self._tiers = planner, memory, tiers
        meshes: list[Any] = [part.mesh for part in memory.config.shards.parts]
        links = [None, *itertools.starmap(Link, itertools.pairwise(meshes)), None]
        self.runners = [
            ModelRunner(model, head, memory, *links[n : n + 2])
            for n, model in enumerate(models)
            if model is not None
        ]
        self.runner = None if models[-1] is None else self.runners[-1]  # the one that samples
        samplers = {device.process_index for device in meshes[-1].devices.flat}
        self.is_sampled_everywhere = len(samplers) == jax.process_count()
        # Several processes or stages keep nothing off the device.
        self.transfers: Any = None if self.runner is None else Transfers(self.runner)
        self.scheduler = self._new_scheduler()
        # The steps whose results have not been read, oldest first. None is a step with no work.
        self.in_flight: list[tuple[ScheduledBatch, PendingOutput | None] | None]
        self.in_flight = [None] * len(models)

    def add(self, requests: Sequence[Request]) -> None:
        self.scheduler.add(requests)
        for runner in self.runners:
            runner.expect(requests)

    def grow(self, memory: MemoryPlan) -> None:
        self.memory = memory
        for runner in self.runners:
            runner.allocate(memory, keep=True)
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
        self.memory, self.in_flight = memory, [None] * memory.config.num_stages
        for runner in self.runners:
            runner.allocate(memory, keep=False)
        self.scheduler = self._new_scheduler()
        self.scheduler.add(requests)

    def schedule(self) -> ScheduledBatch | None:
        """The next step, unless it has no work. One more is in flight than there are stages."""
        if len(self.in_flight) > self.memory.config.num_stages:
            return None
        if (batch := self.scheduler.schedule()).is_empty:
            self.in_flight.append(None)
        elif self.memory.config.num_stages > 1:
            self._follow_constraints(batch)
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
        if self.memory.config.num_stages == 1:
            self._follow_constraints(batch)
        changed = self.scheduler.update(batch, output)
        for runner in self.runners if self.memory.config.state_bytes else ():
            runner.keep_accepted_states(batch)
        return changed

    def _follow_constraints(self, batch: ScheduledBatch) -> None:
        """One must fail here if it does where the step is sampled, and before a stage goes on."""
        for running in filter(None, batch.samplers if self.runner is None else ()):
            if (request := running.request).constraint is not None and not request.finished:
                request.constraint.allowed_after(request.tokens)

    def _new_scheduler(self) -> Scheduler:
        offloader = Offloader(self._tiers, self.transfers)
        return Scheduler(self.memory, offloader, proposers(self.memory.config, self.runner))


def wait_for_all(replicas: Sequence[Replica]) -> list[StepOutput | None]:
    """The results of each replica's oldest step, from whichever process ran it."""
    outputs = [replica.wait() for replica in replicas]
    is_everywhere = all(replica.is_sampled_everywhere for replica in replicas)
    if is_everywhere or not any(replica.in_flight[0] for replica in replicas):
        return outputs
    by_process = distributed.from_all([output and to_json(output) for output in outputs])
    found = (next(filter(None, copies), None) for copies in zip(*by_process, strict=True))
    return [content and from_json(content) for content in found]
