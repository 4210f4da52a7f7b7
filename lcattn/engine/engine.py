"""The engine: add requests, abort them and step, at any time."""

import dataclasses
import itertools
import os
import threading
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from lcattn.checkpoints import tensors
from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.distributed import is_first
from lcattn.engine.config import EngineArgs, EngineConfig
from lcattn.engine.memory import MemoryPlan
from lcattn.engine.model_runner import ModelRunner
from lcattn.engine.pending import PendingOutput
from lcattn.engine.policy import Policy
from lcattn.engine.processor import Processor
from lcattn.engine.request import Request
from lcattn.engine.scheduler import Scheduler
from lcattn.engine.sizing import MemoryPlanner
from lcattn.models.config import with_quantization
from lcattn.models.decoder import Decoder, Origin

type Source = str | os.PathLike[str] | Decoder | Checkpoint


class Engine:
    """Until `load` it knows only the config, so requests can be checked before weights are read.

    The requests are the only state that must survive. If a change to the rest is interrupted, the
    next call starts from an empty cache and computes the requests' tokens again.
    """

    def __init__(self, model: Source, args: EngineArgs, policy: Policy | None = None) -> None:
        """`policy` stands in for the pattern and positions of `args`."""
        if not isinstance(model, Decoder | Checkpoint):
            model = Checkpoint.open(model, args.revision, args.tokenizer)
        progress = args.progress and is_first()
        source = model if isinstance(model, Decoder) else model.as_stored(progress)
        self.checkpoint = source if isinstance(source, Checkpoint) else _origin_of(source, args)
        model_config = source.config.with_dtype(args.dtype)
        if isinstance(source, Decoder) and model_config != source.config:
            raise ValueError(
                f"dtype={model_config.dtype} is not the Decoder's {source.config.dtype}; "
                "leave it unset"
            )
        model_config = with_quantization(model_config, args.quantization)
        policy = policy or Policy.choose(
            model_config, args.pattern, args.dual_chunk, self.checkpoint
        )
        self.config = EngineConfig.resolve(args, policy)
        loaded = isinstance(source, Decoder) and tensors.is_in_place(source, self.config.shards)
        self.planner = MemoryPlanner(self.config, loaded=loaded)
        self.processor = Processor(self.config, self.planner, self.checkpoint)
        self._source: Decoder | Checkpoint | None = source

        self._requests: dict[Request, None] = {}  # every one that has not been taken out, in order
        # The steps whose results have not been read, oldest first. None is a step with no work.
        self._in_flight: list[PendingOutput | None] = [None]
        self._changing = False  # It stays set if a change is interrupted.
        self._lock = threading.RLock()

    def load_weights(self, shared: Decoder | None = None) -> None:
        """Reads the weights, or takes those of `shared`."""
        source, shards, progress = shared or self._source, self.config.shards, self.config.progress
        assert source is not None
        if isinstance(source, Decoder):
            self.model = tensors.moved(source, shards, progress)
        else:
            self.model = tensors.place(source.reader(shards.config, progress), shards, progress)
        self.model.origin = Origin(self.checkpoint)
        self._source = None

    def load(self, longest: int | None = None, shared: Decoder | None = None) -> None:
        """Loads the weights, and allocates a cache for sequences of `longest` tokens."""
        memory = self.planner.initial if longest is None else self.planner.for_job(longest)
        self._load(memory, shared)

    def load_to_serve(self) -> None:
        """Loads the weights, allocates a cache that never grows, and compiles the usual steps."""
        self._load(self.planner.for_serving())
        defaults = self.processor.defaults
        changes: list[dict[str, Any]] = [{}, {"temperature": 0}, {"temperature": 1}]
        changes.append({"temperature": 1, "top_p": 0.9})
        self.runner.compile_ahead([dataclasses.replace(defaults, **x) for x in changes])

    @property
    def memory(self) -> MemoryPlan:
        return self.runner.memory

    def add_requests(self, requests: Sequence[Request]) -> None:
        """Queues `requests`, and grows the cache if they call for it."""
        with self._lock:
            self.make_room(requests)
            self._begin_change()
            # The cached pages would be those of other weights. No one can reach a server's.
            if not self.memory.serving and self.runner.weights_changed():
                self.runner.read_weights()
                self._restart(self.memory)
            self._requests.update(dict.fromkeys(requests))
            self.scheduler.add(requests)
            self.runner.expect(requests)
            self._changing = False

    def abort(self, requests: Iterable[Request]) -> None:
        """Ends requests wherever they stand. It is safe from another thread or a finalizer."""
        for request in requests:
            if not request.finished:
                request.fail(RuntimeError("the request was aborted"))
        if self._changing:  # The change in progress, or the next one, takes them out.
            return
        with self._lock:
            self._begin_change()
            self._changing = False

    def step(self) -> list[Request]:
        """Starts the next step, then finishes the one before, which the device ran meanwhile.

        Returns the requests that got a token or ended.
        """
        with self._lock:
            self._begin_change()
            if len(self._in_flight) < 2:
                batch = self.scheduler.schedule()
                self._in_flight.append(None if batch.is_empty else self.runner.execute(batch))
            self._changing = False

            # Most interrupts come during this wait, and they lose nothing.
            previous = self._in_flight[0]
            output = None if previous is None else previous.wait()

            self._changing = True
            changed = []
            if previous is not None and output is not None:
                changed = self.scheduler.update(previous.batch, output)
            del self._in_flight[0]
            self._remove_finished()
            self._changing = False
            return changed

    def run(
        self, groups: Iterable[Sequence[Request] | None]
    ) -> Generator[list[Request], None, None]:
        """The driver loop. It yields the requests that have ended, after each step.

        A group is added when the queue runs low, and None says that there is none just now. If the
        loop is left early, its requests end.
        """
        groups, live, enough = iter(groups), list[Request](), 2 * self.config.max_running
        try:
            while True:
                if len(live) <= self.config.max_running * 3 // 2:
                    known = len(live)
                    while len(live) < enough and (group := next(groups, None)) is not None:
                        live += group
                    if len(live) > known:
                        self.add_requests(live[known:])
                if not live:
                    return
                self.step()
                ended = {request: None for request in live if request.finished}
                if ended:
                    live = [request for request in live if request not in ended]
                yield list(ended)
        finally:
            self.abort(live)

    def make_room(self, requests: Sequence[Request]) -> None:
        """Grows the cache for `requests`. Raises ValueError if one of them cannot fit."""
        with self._lock:
            live = [request for request in self._requests if not request.finished]
            for _, alike in itertools.groupby(requests, lambda request: request.plan.policy):
                new = list(alike)
                resize = self.planner.make_room(self.memory, live, new)
                if resize is not None and resize.plan != self.memory:
                    self.resize(resize.plan, keep=resize.keep)
                live += new

    def resize(self, memory: MemoryPlan, *, keep: bool) -> None:
        """Without `keep`, cached prefixes are lost and running requests are computed again."""
        with self._lock:
            self._begin_change()
            if keep:
                self.runner.allocate(memory, keep=True)
                self.scheduler.grow(memory)
            else:
                self._restart(memory)
            self._changing = False

    def _load(self, memory: MemoryPlan, shared: Decoder | None = None) -> None:
        self.load_weights(shared)
        self.runner, self.scheduler = ModelRunner(self.model, memory), Scheduler(memory)

    def _begin_change(self) -> None:
        was_interrupted, self._changing = self._changing, True
        if was_interrupted:
            for request in self._requests:
                request.repair()
            self._restart(self.memory)
        self._remove_finished()

    def _restart(self, memory: MemoryPlan) -> None:
        self._in_flight = [None]
        self._requests = {request: None for request in self._requests if not request.finished}
        self.runner.allocate(memory, keep=False)
        self.scheduler = Scheduler(memory)
        self.scheduler.add(self._requests)

    def _remove_finished(self) -> None:
        for request in [request for request in self._requests if request.finished]:
            self.scheduler.remove(request)
            del self._requests[request]


def _origin_of(model: Decoder, args: EngineArgs) -> Checkpoint | None:
    """Where a decoder's tokenizer, end tokens and sampling defaults come from."""
    if args.revision is not None:
        raise ValueError(f"revision={args.revision!r} is for a hub id, not a Decoder; leave it out")
    if model.origin.checkpoint is not None:
        return model.origin.checkpoint.with_tokenizer(args.tokenizer)
    return None if args.tokenizer is None else Checkpoint.of_config(model.config, args.tokenizer)
