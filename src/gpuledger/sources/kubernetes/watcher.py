"""Follows all resources of one cluster, and keeps what it has seen until the ledger has it."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from gpuledger.core.errors import GpuLedgerError
from gpuledger.core.findings import Finding
from gpuledger.core.times import Interval, union
from gpuledger.model.evidence import RECORDS, WATCHED, Facts, Kind, Span, Subject, join_spans
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.kubernetes.client import ApiServer, Forbidden, NotServed
from gpuledger.sources.kubernetes.feed import Feed, Position
from gpuledger.sources.kubernetes.owners import owners_named_in
from gpuledger.sources.kubernetes.pods import PODS
from gpuledger.sources.kubernetes.resources import RESOURCES

# A single read watches for this long to get the changes since the last one.
_CATCH_UP_SECONDS = 2
# A list that has expired is tried again, but not without end.
_MOST_STEPS = 4
_RETRY_SECONDS = 1
# A permission may be granted, or a scheduler installed, at any time.
_ASK_AGAIN_SECONDS = 60


@dataclass
class Seen:
    """All that has been seen and is not in the ledger yet."""

    facts: Facts = field(default_factory=dict)
    watched: list[Interval] = field(default_factory=list)
    """The time in which no change to a pod was missed."""
    positions: dict[str, Position] = field(default_factory=dict)
    """By the name of each resource."""


class Watcher:
    def __init__(
        self, server: ApiServer, settings: Settings, clock: Callable[[], int], positions: Mapping[str, Position]
    ) -> None:
        self._feeds = [Feed(server, one, settings, clock, positions.get(one.name)) for one in RESOURCES]
        self._seen = Seen()
        self._owners: set[Subject] = set()
        self._threads: list[threading.Thread] = []
        self._yet_to_answer = set(self._feeds)

    def read_once(self) -> None:
        """Reads each resource as it is now, with the changes since its position if the server still has them."""

        def catch_up(feed: Feed) -> None:
            for _ in range(_MOST_STEPS):
                feed.advance(_CATCH_UP_SECONDS)
                if feed.trouble or not feed.is_behind:
                    break

        with ThreadPoolExecutor(len(self._feeds), "kubernetes") as pool:
            list(pool.map(catch_up, self._feeds))

    def start(self, watch_seconds: int, stop: threading.Event) -> None:
        """Follows each resource in a thread of its own. Nobody need wait for them after the stop."""

        def follow(feed: Feed) -> None:
            while not stop.is_set():
                feed.advance(_CATCH_UP_SECONDS if feed.is_behind else watch_seconds)
                if feed.trouble or not feed.is_behind:
                    self._yet_to_answer.discard(feed)
                if feed.trouble:
                    stop.wait(_ASK_AGAIN_SECONDS if isinstance(feed.trouble, Forbidden | NotServed) else _RETRY_SECONDS)

        for feed in self._feeds:
            self._threads.append(threading.Thread(target=follow, args=[feed], name=feed.resource.name, daemon=True))
            self._threads[-1].start()

    @property
    def is_alive(self) -> bool:
        return all(thread.is_alive() for thread in self._threads)

    @property
    def is_starting(self) -> bool:
        """Some resource has been neither read nor refused yet."""
        return bool(self._yet_to_answer) and self.is_alive

    def collect(self) -> Seen:
        """Returns all that was seen since `release`, so that nothing is lost if it cannot be stored."""
        seen, new = self._seen, Facts()
        for feed in self._feeds:
            facts, watched, position = feed.take()
            for subject, spans in facts.items():
                new.setdefault(subject, []).extend(spans)
            if position:
                seen.positions[feed.resource.name] = position
            if feed.resource is PODS and watched:
                # Each unbroken watch has a stream of its own, so that no gap between two is ever joined over.
                new[RECORDS] = [
                    Span("complete", (), f"{WATCHED}{since_ms}", start_ms, end_ms - 1, 1)
                    for since_ms, start_ms, end_ms in watched
                ]
                seen.watched = union([*seen.watched, *((one.start_ms, one.end_ms) for one in watched)])
        # An owner may be heard of just after its last pod has gone.
        earlier, self._owners = self._owners, owners_named_in(new)
        for subject, spans in new.items():
            if subject.kind != Kind.OWNER or subject in self._owners or subject in earlier:
                seen.facts[subject] = join_spans([*seen.facts.get(subject, ()), *spans])
        return seen

    def release(self) -> None:
        """Forgets what `collect` returned, once it is in the ledger."""
        self._seen = Seen()

    def failure(self) -> GpuLedgerError | None:
        """Returns why pods cannot be read at present, unless that is for want of a permission."""
        trouble = next(feed.trouble for feed in self._feeds if feed.resource is PODS)
        return None if isinstance(trouble, Forbidden) else trouble

    def findings(self) -> list[Finding]:
        """Returns a finding for each resource that cannot be read, apart from those that a cluster need not have."""
        return [
            _describe_trouble(feed)
            for feed in self._feeds
            if feed.trouble and not (feed.resource.is_optional and isinstance(feed.trouble, NotServed))
        ]


def _describe_trouble(feed: Feed) -> Finding:
    resource = feed.resource
    if not isinstance(feed.trouble, Forbidden):
        message = f"The {resource.name} were not read. {feed.trouble}"
        return Finding("resource_unread", "warning", resource.name, message, "The next read tries it again.")
    rule = f'{{apiGroups: ["{resource.group}"], resources: [{resource.plural}], verbs: [list, watch]}}'
    return Finding(
        "resource_forbidden",
        "error" if resource is PODS else "warning",
        resource.name,
        f"The API server does not let this account list and watch {resource.name}, so they are left out.",
        f"Add this rule to the account's ClusterRole: {rule}",
    )
