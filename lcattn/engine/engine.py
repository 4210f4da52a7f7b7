"""The engine: add requests, abort them and step, at any time."""

import dataclasses
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import jax

from lcattn.checkpoints import tensors
from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.checkpoints.stored_head import StoredHead
from lcattn.distributed import is_first
from lcattn.engine.cache.identity import identity
from lcattn.engine.cache.tiers import Tiers
from lcattn.engine.config import EngineArgs, EngineConfig
from lcattn.engine.frontend.processor import Processor
from lcattn.engine.memory.prediction import MemoryPlan
from lcattn.engine.memory.sizing import MemoryPlanner
from lcattn.engine.replica import Replica, wait_for_all
from lcattn.engine.request import Request
from lcattn.engine.runner import fp8_calibration, user_modules
from lcattn.engine.runner.model_runner import ModelRunner
from lcattn.engine.scheduler.policy import Policy
from lcattn.engine.scheduler.routing import route
from lcattn.models import module_tree
from lcattn.models.changes import ChangeTracker
from lcattn.models.config import with_quantization
from lcattn.models.decoder import Decoder, Origin
from lcattn.models.sharding import Shards

type Source = str | os.PathLike[str] | Decoder | Checkpoint


class Engine:
    """Until `load` it knows only the config, so requests can be checked before weights are read.

    The requests are the only state that must survive. If a change to the rest is interrupted, the
    next call starts from an empty cache and computes the requests' tokens again.
    """

    def __init__(self, model: Source, args: EngineArgs, policy: Policy | None = None) -> None:
        """`policy` stands in for the pattern and positions of `args`."""
        if not isinstance(model, Decoder | Checkpoint):
            model = Checkpoint.open(model, args.revision, args.tokenizer, args.adapter)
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
        self.config = EngineConfig.resolve(
            args, policy, source if isinstance(source, Decoder) else None
        )
        self._head = None
        if self.config.speculation == "mtp":
            self._head = StoredHead.find(
                self.checkpoint, policy.config, args.quantization, progress
            )
            self.config = self.config.with_head(self._head.config)
        loaded = isinstance(source, Decoder) and tensors.is_in_place(source, self.config.shards)
        self.planner = MemoryPlanner(self.config, loaded=loaded)
        self.processor = Processor(self.config, self.planner, self.checkpoint)
        self.tiers = Tiers(args)
        self._keeps_documents = False
        self._source: Decoder | Checkpoint | None = source

        self.replicas: list[Replica] = []
        self._requests: dict[Request, Replica] = {}  # all that have not been taken out, in order
        self._changing = False  # It stays set if a change is interrupted.
        self._lock = threading.RLock()

    def load_weights(self, shared: Decoder | None = None) -> None:
        """Reads the weights, or takes those of `shared`."""
        source, shards, progress = shared or self._source, self.config.shards, self.config.progress
        assert source is not None
        if isinstance(source, Decoder):
            self.model = tensors.reshard(source, shards, progress)
        else:
            self.model = tensors.shard_weights(
                source.reader(shards.config, progress), shards, progress
            )
            if adapters := source.lora_modules(shards.config):
                module_tree.wrap_in_lora(self.model, adapters)
                self.model = tensors.reshard(self.model, shards, False)
        self.model.origin = Origin(self.checkpoint)
        user_modules.check(self.model, self.config)
        self._tracker = ChangeTracker(self.model)
        self._name_for_disk(source if isinstance(source, Checkpoint) else None)
        self._source = None

    def load(self, longest: int | None = None, shared: Decoder | None = None) -> None:
        """Loads the weights, and allocates a cache.

        With `longest` it is for one job, of sequences up to that long. Otherwise it grows to keep
        the documents of earlier calls.
        """
        self._keeps_documents = longest is None
        self._load(lambda x: x.initial if longest is None else x.for_job(longest), shared)

    def load_to_serve(self) -> None:
        """Loads the weights, allocates a cache that never grows, and compiles the usual steps."""
        self._keeps_documents = True
        self._load(MemoryPlanner.for_serving)
        if self.config.on_gpu:  # A CPU would take minutes, for programs that it may never need.
            self.compile_ahead()

    def compile_ahead(self) -> None:
        defaults = self.processor.defaults
        changes: list[dict[str, Any]] = [{}, {"temperature": 0}, {"temperature": 1}]
        changes += [{"temperature": 1, "top_p": 0.9}, {"temperature": 1, "top_k": 1}]
        for runner in self._runners:
            runner.compile_ahead([dataclasses.replace(defaults, **x) for x in changes])
        if self.tiers.max_host_bytes or self.tiers.disk:
            for replica in self.replicas:
                replica.transfers.compile_ahead()

    def unload(self) -> None:
        """Frees the cache, and every copy of the weights but `model`."""
        self.replicas = []
        self.tiers.clear_host()

    @property
    def memory(self) -> MemoryPlan:
        """That of the replica that has `model`."""
        return self._runners[0].memory

    def add_requests(self, requests: Sequence[Request]) -> None:
        """Queues `requests`, and grows the cache if they call for it."""
        with self._lock:
            routed = self.make_room(requests)
            if self.tiers.disk is not None and not all(x.plan.is_portable for x in requests):
                warnings.warn("cache_dir keeps no pages under a pattern of your own", stacklevel=2)
            # No one can reach a server's model.
            if not self.memory.serving and self._tracker.has_changed(self.model):
                self._read_model()
            self._begin_change()
            for replica, new in zip(self.replicas, routed, strict=True):
                self._requests.update(dict.fromkeys(new, replica))
                replica.add(new)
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
            for replica in self.replicas:
                if batch := replica.schedule():
                    pending = None
                    for runner in replica.runners:
                        pending = runner.execute(batch)
                    replica.in_flight.append((batch, pending))
            self._changing = False

            try:
                outputs = wait_for_all(self.replicas)  # An interrupt here loses nothing.
            except jax.errors.JaxRuntimeError:  # A step has failed, and so has its cache.
                self._changing = True
                raise

            self._changing = True
            changed = []
            for replica, output in zip(self.replicas, outputs, strict=True):
                changed += replica.finish_step(output)
            self._remove_finished()
            self._changing = False
            return changed

    def run(
        self, groups: Iterable[Sequence[Request] | None]
    ) -> Generator[list[Request], None, None]:
        """The driver loop. It yields the requests that have ended, after each step.

        A group is added when the queue runs low, and None says that there is none just now. If the
        loop is left early, its requests end. It goes on until all pages have started for the disk.
        """
        groups, live = iter(groups), list[Request]()
        enough = 2 * self.config.batching.max_running * len(self.replicas)
        if self.memory.serving:  # Its scheduler must see every call, to choose fairly among them.
            enough = sys.maxsize
        try:
            while True:
                if len(live) <= enough * 3 // 4:
                    known = len(live)
                    while len(live) < enough and (group := next(groups, None)) is not None:
                        live += group
                    if len(live) > known:
                        self.add_requests(live[known:])
                if not live and not self._is_saving():
                    return
                self.step()
                ended = {request: None for request in live if request.finished}
                if ended:
                    live = [request for request in live if request not in ended]
                yield list(ended)
        finally:
            self.abort(live)

    def make_room(self, requests: Sequence[Request]) -> list[list[Request]]:
        """Routes `requests` among the replicas, and grows the caches for them.

        Raises ValueError if one of them cannot fit.
        """
        with self._lock:
            routed = route(requests, [replica.scheduler for replica in self.replicas])
            for replica, own in zip(self.replicas, routed, strict=True):
                live = [request for request in self._owned(replica) if not request.finished]
                for _, alike in itertools.groupby(own, lambda request: request.plan.policy):
                    new = list(alike)
                    resize = replica.planner.make_room(replica.memory, live, new)
                    if resize is not None and resize.plan != replica.memory:
                        self.resize(resize.plan, keep=resize.keep)
                    if self._keeps_documents and not live and not replica.memory.serving:
                        self._keep_documents(replica, new)
                    live += new
            return routed

    def resize(self, memory: MemoryPlan, *, keep: bool) -> None:
        """Changes the replica that `memory` is for.

        Without `keep`, documents go to the host tier, and running requests are computed again.
        """
        with self._lock:
            self._begin_change()
            replica = self.replicas[self.config.replicas.index(memory.config.shards)]
            if keep:
                replica.grow(memory)
            else:
                replica.offload()
                replica.restart(memory, self._owned(replica))
            self._changing = False

    def clear_cache(self) -> None:
        """Drops the pages that no request holds, from the devices and from the host tier."""
        with self._lock:
            self._begin_change()
            for replica in self.replicas:
                replica.scheduler.cache.evict_idle()
                replica.scheduler.cache.offloader.forget_evicted()
            self.tiers.clear_host()
            self._changing = False
            self.tiers.wait_for_writes()

    @property
    def _runners(self) -> list[ModelRunner]:
        return [runner for replica in self.replicas for runner in replica.runners]

    def _load(
        self, plan: Callable[[MemoryPlanner], MemoryPlan], shared: Decoder | None = None
    ) -> None:
        planners = list(map(self.planner.for_replica, self.config.replicas))
        plans = list(map(plan, planners))
        self.load_weights(shared)
        model = fp8_calibration.with_cache_scales(self.model, self.config)
        self.replicas = [
            Replica(
                planner,
                x,
                [self._model_on(model, part) for part in x.config.shards.parts],
                self._head_on(x.config),
                self.tiers,
            )
            for planner, x in zip(planners, plans, strict=True)
        ]
        self.tiers.set_sizes(keeps_documents=self._keeps_documents)

    def _keep_documents(self, replica: Replica, new: Sequence[Request]) -> None:
        if any(kept := replica.scheduler.cache.pages_to_keep(new)):
            plan = replica.planner.to_keep(replica.memory, new, kept)
            if plan != replica.memory:
                self.resize(plan, keep=True)

    def _is_saving(self) -> bool:
        return any(replica.scheduler.cache.offloader.is_saving for replica in self.replicas)

    def _name_for_disk(self, source: Checkpoint | None) -> None:
        if self.tiers.disk is not None:
            label = "a Decoder" if source is None else source.name
            self.tiers.set_model(label, identity(self.model, self.config, source))

    def checked_model(self) -> Decoder:
        """`model` as it stands now, with anything that a user has added put on the devices."""
        model = tensors.reshard(self.model, self.config.shards, False)
        user_modules.check(model, self.config)
        return model

    def _model_on(self, model: Decoder, shards: Shards) -> Decoder | None:
        """`model`, or a copy of it for a stage or another replica of this process."""
        if shards == self.config.shards:
            return model
        return tensors.reshard(model, shards, False) if shards.local_devices else None

    def _head_on(self, config: EngineConfig) -> Decoder | None:
        shards = config.head_shards
        return self._head.load(shards) if self._head and shards and shards.local_devices else None

    def _read_model(self) -> None:
        """Starts from an empty cache, since its pages are those of other weights."""
        checked = fp8_calibration.with_cache_scales(self.checked_model(), self.config)
        self._begin_change()
        self._name_for_disk(None)
        self.tiers.clear_host()
        for runner in self._runners:
            model = self._model_on(checked, runner.shards)
            assert model is not None
            runner.read_weights(model)
        self._restart()
        self._tracker, self._changing = ChangeTracker(self.model), False

    def _owned(self, replica: Replica) -> list[Request]:
        return [request for request, owner in self._requests.items() if owner is replica]

    def _begin_change(self) -> None:
        was_interrupted, self._changing = self._changing, True
        if was_interrupted:
            for request in self._requests:
                request.repair()
            self._restart()
        self._remove_finished()

    def _restart(self) -> None:
        self._requests = {x: owner for x, owner in self._requests.items() if not x.finished}
        for replica in self.replicas:
            replica.restart(replica.memory, self._owned(replica))

    def _remove_finished(self) -> None:
        for request in [request for request in self._requests if request.finished]:
            self._requests[request].scheduler.remove(request)
            del self._requests[request]


def _origin_of(model: Decoder, args: EngineArgs) -> Checkpoint | None:
    """Where a decoder's tokenizer, end tokens and sampling defaults come from."""
    if args.revision is not None:
        raise ValueError(f"revision={args.revision!r} is for a hub id, not a Decoder; leave it out")
    if args.adapter is not None:
        raise ValueError(
            f"adapter={args.adapter!r} is for a checkpoint; give the model's folder or hub id"
        )
    if model.origin.checkpoint is not None:
        return model.origin.checkpoint.with_tokenizer(args.tokenizer)
    return None if args.tokenizer is None else Checkpoint.of_config(model.config, args.tokenizer)
