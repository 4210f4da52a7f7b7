"""The waiting requests, in an order that shares the running ones among clients and their calls."""

import collections
from collections.abc import Hashable, Iterable, Iterator, Reversible

from lcattn.engine.request import Request

type _Calls = collections.OrderedDict[Hashable, collections.deque[Request]]


class FairQueue:
    """Next is the client with the fewest running, and its call with the fewest. Ties go by age.

    Unless it `is_fair`, all requests count as one call's, and so keep their order.
    """

    def __init__(self, *, is_fair: bool) -> None:
        self.is_fair = is_fair
        self._clients = collections.OrderedDict[Hashable, _Calls]()
        self._of_client = collections.Counter[Hashable]()  # running requests
        self._of_call = collections.Counter[Hashable]()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Request]:
        return (x for calls in self._clients.values() for call in calls.values() for x in call)

    def extend(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._queue_of(request).append(request)
            self._length += 1

    def put_back(self, request: Request) -> None:
        """For one that has been preempted."""
        client, call = self._owners(request)
        self._queue_of(request).appendleft(request)
        self._clients[client].move_to_end(call, last=False)
        self._length += 1

    def first(self) -> Request:
        calls = self._clients[_least(self._clients, self._of_client)]
        return calls[_least(calls, self._of_call)][0]

    def remove(self, request: Request) -> None:
        client, call = self._owners(request)
        calls = self._clients[client]
        calls[call].remove(request)
        self._length -= 1
        if not calls[call]:
            del calls[call]
        if not calls:
            del self._clients[client]

    def start(self, request: Request) -> None:
        self._clients.move_to_end(self._owners(request)[0])
        self.remove(request)
        self._count(request, 1)

    def stop(self, request: Request) -> None:
        self._count(request, -1)

    def to_preempt(self, running: Reversible[Request]) -> Request | None:
        """The youngest of a client that runs at least two more than one that waits.

        Failing that, it is the youngest of such a call, among one client's calls.
        """
        if not self.is_fair or not self._length:
            return None
        largest = max(self._of_client, key=self._of_client.__getitem__, default=None)
        if self._of_client[largest] > self._of_client[self.first().client] + 1:
            victims = [x for x in reversed(running) if x.client == largest]
        else:
            fewest = {
                client: self._of_call[_least(self._clients[client], self._of_call)]
                for client in self._of_client.keys() & self._clients.keys()
            }
            victims = [
                x
                for x in reversed(running)
                if x.client in fewest and self._of_call[x.call] > fewest[x.client] + 1
            ]
        return max(victims, key=lambda x: self._of_call[x.call], default=None)

    def _owners(self, request: Request) -> tuple[Hashable, Hashable]:
        return (request.client, request.call) if self.is_fair else (None, None)

    def _queue_of(self, request: Request) -> collections.deque[Request]:
        client, call = self._owners(request)
        calls = self._clients.setdefault(client, collections.OrderedDict())
        return calls.setdefault(call, collections.deque())

    def _count(self, request: Request, change: int) -> None:
        for counts, owner in zip(
            (self._of_client, self._of_call), self._owners(request), strict=True
        ):
            counts[owner] += change
            if not counts[owner]:
                del counts[owner]


def _least(owners: Iterable[Hashable], counts: collections.Counter[Hashable]) -> Hashable:
    """Among thousands that wait, one of the first few has none running."""
    for owner in owners:
        if owner not in counts:
            return owner
    return min(owners, key=counts.__getitem__)
