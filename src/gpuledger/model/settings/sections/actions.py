"""The settings of policies, and of the safeguards that all of them share."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpuledger.core.globs import globs_in
from gpuledger.core.times import parse_duration_ms
from gpuledger.model.settings.sections.schedule import Access, check_duration, check_url
from gpuledger.model.settings.types import Match, Name

Condition = Literal["idle", "over_budget", "unhealthy"]
Hold = Literal["quota", "kueue", "slurm"]
# On a Kubernetes object, "true" in the first keeps every policy away, and a time in the second snoozes a countdown.
EXEMPT_ANNOTATION, SNOOZE_ANNOTATION = "gpuledger.io/exempt", "gpuledger.io/snooze-until"
_KEYS_OF_PLACES = (
    *("team", "department", "cost_centre", "cluster", "namespace", "queue", "account", "parent_account"),
    "namespace_label",
)
_KEYS_OF_NODES = "cluster", "node", "node_label"
_DEFAULTS_FOR_IDLE = {"warn_after": "2h", "act_after": "4h", "max_snooze": "24h"}


class Policy(Struct, frozen=True, kw_only=True):
    """A rule that warns, and then acts. Of the policies with one `when`, the first whose `match` fits decides."""

    name: Annotated[str, Meta(min_length=1, max_length=100)]
    """What the policy is called in warnings and in the log. No two policies have the same name."""
    when: Condition
    """What the policy acts on."""
    match: Match = {}
    """Globs that say what the policy is for. The keys are a budget's. A policy cannot match everything."""
    exempt: tuple[Match, ...] = ()
    """Tables like `match`. What fits any of them is left alone."""
    warn_after: str | None = None
    """How long the condition must last before the warning. By default it is 2h for `idle`, and otherwise 0s."""
    act_after: str | None = None
    """How long it must last before the action. By default it is 4h for `idle`, and otherwise 0s."""
    max_snooze: str | None = None
    """How far the owner may put the action off. By default it is 24h for `idle`, and otherwise 0s."""
    enforce: bool = False
    """Whether the policy warns and acts. Otherwise `gpuledger act` only says what it would do."""
    budget: Name | Annotated[list[Name], Meta(min_length=1)] | None = None
    """For `over_budget`, globs of the names of the budgets to enforce. It can stand in for `match`."""
    hold: Annotated[tuple[Hold, ...], Meta(min_length=1)] | None = None
    """For `over_budget`, how new work is held: by `quota`, `kueue` or `slurm`. By default it is `quota` and `slurm`."""
    plan: Name | None = None
    """For `unhealthy`, the certification plan to run on a repaired node. Without one, you certify the node yourself."""

    def __post_init__(self) -> None:
        for name in _DEFAULTS_FOR_IDLE:
            check_duration(self, name, "1m" if (self.when, name) == ("idle", "warn_after") else "0s", "30d")
        if self.when != "over_budget" and (self.budget or self.hold):
            raise ValueError(f'{"budget" if self.budget else "hold"} applies only to when = "over_budget". Remove it')
        keys = (key for match in (self.match, *self.exempt) for key in match if self.when == "over_budget")
        if key := next((key for key in keys if key.partition(":")[0] not in _KEYS_OF_PLACES), None):
            raise ValueError(
                f"a hold stops all new work in a namespace, a queue or an account, so it cannot go by {key}. "
                f"Use {', '.join(_KEYS_OF_PLACES)}:KEY"
            )
        if self.when == "unhealthy":
            self._check_keys_for_nodes()
        elif self.plan:
            raise ValueError('plan applies only to when = "unhealthy". Remove it')
        conditions = *self.match.values(), self.budget or "*"
        if all(any(not glob.strip("*?") for glob in globs_in(globs)) for globs in conditions):
            example = 'cluster = "berlin"' if self.when == "unhealthy" else 'team = "vision"'
            raise ValueError(f"match fits everything. Say what the policy is for, as in match = {{ {example} }}")
        if not all(self.exempt):
            raise ValueError("exempt has an empty table, which fits everything. Give it a key, or remove it")
        # Only a policy that stops nothing may act as soon as it has warned.
        if self.grace_ms < 0 or (self.when == "idle" and not self.grace_ms):
            raise ValueError(
                f"act_after is {self._duration('act_after')}, so the policy would act before its warning is read. "
                f"Make it longer than warn_after, which is {self._duration('warn_after')}"
            )

    def _check_keys_for_nodes(self) -> None:
        if self.warn_after or self.max_snooze:
            key = "warn_after" if self.warn_after else "max_snooze"
            raise ValueError(f"a node is drained with no warning, so {key} does not apply. Remove it")
        for key in (key for match in (self.match, *self.exempt) for key in match):
            if key.partition(":")[0] not in _KEYS_OF_NODES:
                raise ValueError(
                    f"a whole node is drained, so it cannot go by {key}. Use {', '.join(_KEYS_OF_NODES)}:KEY"
                )

    @property
    def warns(self) -> bool:
        """Whether a warning must be delivered before the action. A drain ends no work, and must wait for no mail."""
        return self.when != "unhealthy"

    @property
    def warn_after_ms(self) -> int:
        return parse_duration_ms(self._duration("warn_after"))

    @property
    def act_after_ms(self) -> int:
        return parse_duration_ms(self._duration("act_after"))

    @property
    def grace_ms(self) -> int:
        """The least time from the delivery of the warning to the action."""
        return self.act_after_ms - self.warn_after_ms

    @property
    def max_snooze_ms(self) -> int:
        return parse_duration_ms(self._duration("max_snooze"))

    @property
    def holds(self) -> tuple[Hold, ...]:
        return self.hold or ("quota", "slurm")

    def _duration(self, name: str) -> str:
        given: str | None = getattr(self, name)
        return given or (_DEFAULTS_FOR_IDLE[name] if self.when == "idle" else "0s")


class Hub(Access, frozen=True, kw_only=True):
    """A JupyterHub whose idle servers may be stopped. Its token needs `read:servers` and `delete:servers`."""

    url: Name
    """The address of the Hub's API, such as `http://hub.jupyter:8081/hub/api`."""
    namespace: Name
    """A glob of the namespaces in which this Hub starts its servers."""
    cluster: Name | None = None
    """The cluster that the Hub is in, as its [[source]] names it."""

    def __post_init__(self) -> None:
        check_url("url", self.url)
        super().__post_init__()


class Actions(Struct, frozen=True, kw_only=True):
    """The safeguards that all policies share."""

    max_actions: Annotated[int, Meta(ge=1, le=100_000)] = 20
    """The breaker trips rather than let more actions than this happen within `per`."""
    max_fleet_ratio: Annotated[float, Meta(gt=0, le=1)] = 0.25
    """It also trips rather than let several actions take more than this part of the fleet's GPUs within `per`."""
    per: str = "1h"
    """The time over which the breaker counts, from 1m to 30d."""
    fresh_within: str = "3m"
    """How old the newest readings may be at a warning or an action for idleness, from 2m to 15m."""
    verdict_within: str = "15m"
    """How recently a node's fault must have been confirmed for the node to be drained, from 2m to 1d."""
    certification_folder: Name | None = None
    """Where the certifications of repaired nodes keep their state and logs. On Slurm, the nodes must share it."""
    attempts: Annotated[int, Meta(ge=1, le=100)] = 3
    """How often a lever that fails is tried before it is left for a day, and how often an inconclusive test is."""
    snooze_for: str = "4h"
    """How long a snooze lasts unless it says otherwise, from 1m to 30d."""
    saving_cap: str = "8h"
    """The longest time for which one stop is taken to save its GPUs, from 1m to 7d."""
    service_url: Name | None = None
    """The service's address, for the link in a warning. By default it is `schedule.link`."""
    hub: tuple[Hub, ...] = ()
    """The JupyterHubs whose idle servers may be stopped."""

    def __post_init__(self) -> None:
        check_duration(self, "per", "1m", "30d")
        check_duration(self, "fresh_within", "2m", "15m")
        check_duration(self, "verdict_within", "2m", "1d")
        check_duration(self, "snooze_for", "1m", "30d")
        check_duration(self, "saving_cap", "1m", "7d")
        if self.service_url:
            check_url("service_url", self.service_url)
