"""The launcher for Kubernetes. Each launch is one Indexed Job with a pod on each node.

It works through kubectl, and so with kubectl's credentials.
"""

import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any

from msgspec import DecodeError, json

from gpuledger.certification.launchers import manifests
from gpuledger.certification.launchers.protocol import (
    Launch,
    LauncherError,
    Node,
    Observation,
    StillRunning,
    Workload,
    number_in,
    run_client,
)
from gpuledger.certification.plan import Launching
from gpuledger.core.times import to_ms

Object = dict[str, Any]
_MODEL_LABELS = ("nvidia.com/gpu.product", "amd.com/gpu.product-name")
_CANNOT_START = {"ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError"}
_NEVER_RAN = {"StartError", "ContainerCannotRun", "ContainerStatusUnknown"}
_OURS = f"--selector={manifests.LAUNCH_LABEL}"
_STAMP = re.compile(rb"\d{4}-\d\d-\d\dT[\d:.+Z-]+ ")
_STOP_SECONDS = 180
_FINAL_LOG_TRIES = 5
_LOGS_AT_ONCE = 8
_MOST_IN_A_SELECTOR = 100
_MOST_LOG_BYTES = 64 * 2**20


class Kubernetes:
    def __init__(self, settings: Launching, bad_conditions: Sequence[str], on_cordoned: bool) -> None:
        self._settings, self._bad_conditions, self._on_cordoned = settings, bad_conditions, on_cordoned
        self._read_until: dict[str, dict[str, bytes]] = {}
        """For each launch and pod, the time of the last line that its log file has."""

    def fleet(self) -> list[Node] | None:
        return [self._node(item) for item in self._get("nodes")]

    def leader(self, launch: Launch) -> str:
        return manifests.hosts(launch)[0]

    def preview_command(self, launch: Launch, workload: Workload) -> list[str]:
        return manifests.container_command(launch, workload, self._settings)

    def start(self, launch: Launch, workload: Workload) -> None:
        items = manifests.objects(launch, workload, self._settings, self._on_cordoned)
        kinds = ",".join(f"{item['kind'].lower()}s" for item in items)
        if (record := launch.folder / "kinds").exists():
            # A start was cut short, and may have left some of them.
            self._delete([launch], kinds)
        record.write_text(kinds)
        listed = json.encode({"apiVersion": "v1", "kind": "List", "items": items})
        namespaces = self._kubectl(
            "create", "--filename=-", r"--output=jsonpath={.metadata.namespace}{'\n'}", stdin=listed
        )
        launch.known_as.write_bytes(b"/".join([*namespaces.split()[:1], launch.token.encode()]))
        (launch.folder / "created").touch()

    def observe(self, launches: Sequence[Launch]) -> list[Observation]:
        found: dict[tuple[str, str], list[Object]] = {}
        for item in self._get("jobs,pods", _OURS):
            found.setdefault((item["kind"], _token(item)), []).append(item)

        def observe_with_logs(launch: Launch) -> Observation:
            jobs, pods = (found.get((kind, launch.token), []) for kind in ("Job", "Pod"))
            seen = _observe_launch(launch, jobs, pods)
            if jobs and not launch.known_as.exists():
                # The process that made the Job was killed before it could note this.
                launch.known_as.write_text(f"{jobs[0]['metadata']['namespace']}/{launch.token}")
            try:
                self._read_logs(launch, pods)
            except LauncherError as error:
                # Without the end of its log, the test would be judged to have been cut short.
                if seen.state == "exited":
                    return self._without_a_log(launch, seen, error)
            return seen

        with ThreadPoolExecutor(_LOGS_AT_ONCE) as pool:
            return list(pool.map(observe_with_logs, launches))

    def stop(self, launches: Sequence[Launch]) -> None:
        records = [path.read_text() for launch in launches if (path := launch.folder / "kinds").exists()]
        for first in range(0, len(launches), _MOST_IN_A_SELECTOR):
            self._delete(launches[first : first + _MOST_IN_A_SELECTOR], max(records, key=len, default="") or "jobs")
        tokens, deadline = {launch.token for launch in launches}, time.monotonic() + _STOP_SECONDS
        while running := [pod for pod in self._get("pods", _OURS) if _token(pod) in tokens and not _has_ended(pod)]:
            if time.monotonic() > deadline:
                name = running[0]["metadata"]["name"]
                raise StillRunning(f"The pod {name} is still there after {_STOP_SECONDS} s.")
            time.sleep(min(self._settings.poll_seconds, 2))
        for launch in launches:
            self._read_until.pop(launch.token, None)

    def _kubectl(self, *arguments: str, stdin: bytes = b"") -> bytes:
        namespace = [f"--namespace={self._settings.namespace}"] if self._settings.namespace else []
        return run_client(["kubectl", *self._settings.options, *namespace, *arguments], stdin)

    def _get(self, kinds: str, *arguments: str) -> list[Object]:
        try:
            return list(json.decode(self._kubectl("get", kinds, "--output=json", *arguments))["items"])
        except (DecodeError, KeyError):
            raise LauncherError("kubectl did not print a list in JSON. Check launcher.options.") from None

    def _delete(self, launches: Sequence[Launch], kinds: str) -> None:
        selector = f"{_OURS} in ({','.join(launch.token for launch in launches)})"
        self._kubectl("delete", kinds, selector, "--ignore-not-found", "--wait=false")

    def _node(self, item: Object) -> Node:
        labels, status = item["metadata"].get("labels", {}), item.get("status", {})
        conditions = {one["type"] for one in status.get("conditions", ()) if one["status"] == "True"}
        problems = ["cordoned"] if item.get("spec", {}).get("unschedulable") else []
        if "Ready" not in conditions:
            problems.append("not ready")
        gpus = str(status.get("allocatable", {}).get(self._settings.gpu_resource, "0"))
        return Node(
            name=item["metadata"]["name"],
            gpu_model=next((labels[key] for key in _MODEL_LABELS if key in labels), None),
            gpus=int(gpus) if gpus.isdecimal() else 0,
            labels=labels,
            problems=[*problems, *(f"marked {name}" for name in self._bad_conditions if name in conditions)],
        )

    def _read_logs(self, launch: Launch, pods: list[Object]) -> None:
        """Copies new lines into the log from the first pod, the last (where training prints steps) and the first to
        fail.
        """
        started = sorted((pod for pod in pods if _state(pod).keys() & {"running", "terminated"}), key=_index)
        ends = [pod for pod in started if _index(pod) in (0, len(launch.nodes) - 1)]
        failed = [pod for pod in started if _state(pod).get("terminated", {}).get("exitCode")]
        read_until, lines = dict(self._read_until.get(launch.token, {})), []
        for name in dict.fromkeys(pod["metadata"]["name"] for pod in (*ends, *failed[:1])):
            last = read_until.get(name, b"")
            since = [f"--since-time={last.decode()}"] if last else []
            flags = (f"--container={manifests.CONTAINER}", "--timestamps", f"--limit-bytes={_MOST_LOG_BYTES}", *since)
            whole = self._kubectl("logs", name, *flags).split(b"\n")[:-1]
            # The server goes back to the whole second. Its times are all of one length, so they compare as text.
            if new := [line for line in whole if _STAMP.match(line) and _stamp(line) > last]:
                read_until[name] = max(map(_stamp, new))
                lines += new
        if lines:
            # After a resume, the pods' logs are read again from their start.
            with launch.log.open("ab" if launch.token in self._read_until else "wb") as log:
                log.write(b"\n".join(sorted(lines, key=_stamp)) + b"\n")
            self._read_until[launch.token] = read_until

    def _without_a_log(self, launch: Launch, seen: Observation, error: LauncherError) -> Observation:
        """Reports an ended launch whose log cannot be read as still running, and after several tries as lost."""
        # The count is in a file, since each poll may be made by another process.
        tries = (number_in(counted := launch.folder / "failed-log-reads") or 0) + 1
        counted.write_text(f"{tries}\n")
        if tries < _FINAL_LOG_TRIES:
            return Observation("running", seen.started_ms)
        return Observation("lost", seen.started_ms, seen.ended_ms, cause=f"Its log cannot be read. {error}")


def _observe_launch(launch: Launch, jobs: list[Object], pods: list[Object]) -> Observation:
    if not jobs and not (launch.folder / "created").exists():
        return Observation("absent")
    states = [_state(pod) for pod in pods]
    ended = [state["terminated"] for state in states if "terminated" in state]
    starts = [one["startedAt"] for state in states for one in state.values() if one.get("startedAt")]
    # A job is in the queue until its last pod has started.
    started_ms = _ms(max(starts)) if len(starts) >= len(launch.nodes) else None
    ended_ms = max((_ms(one["finishedAt"]) for one in ended if one.get("finishedAt")), default=None)
    if cause := _interference(pods) if jobs else "Its Job was deleted.":
        return Observation("lost", started_ms, ended_ms, cause=cause)
    if failures := [one for one in ended if one["exitCode"]]:
        if started_ms is None and manifests.runs_in_first_pod_only(pods[0]):
            # The test did not fail for want of the other pods, so its result stands.
            started_ms = _ms(min(starts)) if starts else ended_ms
        elif started_ms is None:
            return Observation("lost", cause="A pod gave up before the others had left the queue.")
        first = min(failures, key=lambda one: one.get("finishedAt") or "")
        return Observation("exited", started_ms, ended_ms, first["exitCode"])
    if len(ended) >= len(launch.nodes):
        return Observation("exited", started_ms, ended_ms, 0)
    if jobs[0].get("status", {}).get("failed") and not any(_has_ended(pod) for pod in pods):
        return Observation("lost", started_ms, cause="One of its pods was deleted.")
    return Observation("running", started_ms) if started_ms else Observation("queued", cause=_why_queued(jobs[0], pods))


def _why_queued(job: Object, pods: list[Object]) -> str:
    """Returns what keeps a Job's pods from running, which is empty if they are just about to."""
    for pod in pods:
        for condition in pod.get("status", {}).get("conditions", ()):
            if (condition["type"], condition["status"]) == ("PodScheduled", "False"):
                # The scheduler's later sentences are about preemption, which a test does not ask for.
                return f"A pod is not scheduled: {condition.get('message', '').partition('. ')[0].rstrip('.')}."
        if why := _state(pod).get("waiting", {}).get("reason"):
            return f"The pod {pod['metadata']['name']} waits: {why}."
    # A Job has no status until Kubernetes has first tried to make its pods.
    if job.get("status") and len(pods) < job["spec"]["parallelism"]:
        describe = f"kubectl -n {job['metadata']['namespace']} describe job {job['metadata']['name']}"
        return f"Its pods have not been made, as when a quota or Pod Security refuses them. See: {describe}"
    return ""


def _interference(pods: list[Object]) -> str | None:
    """Returns why a pod was kept from running its test, such as an eviction, or None if none was."""
    for pod in pods:
        name, status, state = pod["metadata"]["name"], pod.get("status", {}), _state(pod)
        why = (state.get("waiting") or state.get("terminated") or {}).get("reason")
        if why in _CANNOT_START or why in _NEVER_RAN:
            return f"The pod {name} could not start: {why}."
        is_disrupted = any(
            one["type"] == "DisruptionTarget" and one["status"] == "True" for one in status.get("conditions", ())
        )
        if is_disrupted or pod["metadata"].get("deletionTimestamp"):
            return f"The pod {name} was evicted or deleted."
        if status.get("phase") == "Failed" and "terminated" not in state:
            return f"The node refused the pod {name}: {status.get('reason')}."
    return None


def _state(pod: Object) -> Object:
    statuses = pod.get("status", {}).get("containerStatuses", ())
    return next((one.get("state", {}) for one in statuses if one["name"] == manifests.CONTAINER), {})


def _has_ended(pod: Object) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def _index(pod: Object) -> int:
    return int(pod["metadata"].get("annotations", {}).get("batch.kubernetes.io/job-completion-index", 0))


def _token(item: Object) -> str:
    return str(item["metadata"]["labels"][manifests.LAUNCH_LABEL])


def _stamp(line: bytes) -> bytes:
    return line.partition(b" ")[0]


def _ms(text: str) -> int:
    return to_ms(datetime.fromisoformat(text))
