"""The Kubernetes objects of one launch.

The Job has no failure limit that would make it delete pods, since their logs and exit codes are the evidence.
"""

import tempfile
from pathlib import Path
from typing import Any

from gpuledger.certification.launchers.protocol import Launch, Workload, mpirun, run_client
from gpuledger.certification.plan import Launching

LAUNCH_LABEL = "gpuledger.io/launch"
CONTAINER = "test"
_KEYS = "/etc/gpuledger-mpi"
_SSH_PORT = 2222
# The first pod runs mpirun, which reaches every pod through an sshd of its own, and then lets the others go.
# The arguments are the pods' names in one word, and the command. 127 tells the engine that the test never started.
_MPI = f"""hosts=$1; shift
keys=$(mktemp -d) && cp {_KEYS}/key {_KEYS}/key.pub "$keys" && chmod 600 "$keys/key" || exit 127
mkdir -p /run/sshd
/usr/sbin/sshd -f /dev/null -p {_SSH_PORT} -h "$keys/key" -o "AuthorizedKeysFile=$keys/key.pub" -o StrictModes=no \\
  -o PasswordAuthentication=no -o KbdInteractiveAuthentication=no -o "PidFile=$keys/pid" \\
  -o "SetEnv=PATH=$PATH LD_LIBRARY_PATH=$LD_LIBRARY_PATH" || exit 127
if [ "$JOB_COMPLETION_INDEX" != 0 ]; then until [ -e /tmp/test-ended ]; do sleep 1; done; exit 0; fi
echo "* $(cat "$keys/key.pub")" >"$keys/known"
flags="-p {_SSH_PORT} -i $keys/key -o UserKnownHostsFile=$keys/known -o HostKeyAlias=pod -o BatchMode=yes"
for host in $hosts; do until ssh $flags "$host" true 2>/dev/null; do sleep 1; done; done
OMPI_MCA_plm_rsh_args=$flags OMPI_MCA_orte_keep_fqdn_hostnames=1 PRTE_MCA_plm_ssh_args=$flags \\
  PRTE_MCA_prte_keep_fqdn_hostnames=1 "$@"
status=$?
for host in $hosts; do ssh $flags "$host" touch /tmp/test-ended; done
exit $status"""
# torchrun asks once whether it is the leader, and a pod's name resolves a while after it starts. 2 is "no such name".
_AWAIT_LEADER = 'while getent hosts "$1" >/dev/null 2>&1; [ $? = 2 ]; do sleep 1; done; shift; exec "$@"'
_IN_FIRST_POD = '[ "$JOB_COMPLETION_INDEX" != 0 ] || exec "$@"'


def runs_in_first_pod_only(pod: dict[str, Any]) -> bool:
    """Returns whether a pod belongs to a test that does not need the other pods of its Job to be running."""
    return any(_literal(_IN_FIRST_POD) in one.get("command", ()) for one in pod.get("spec", {}).get("containers", ()))


def hosts(launch: Launch) -> list[str]:
    """Returns the pods' host names. A lone pod has no Service, and so no name in DNS."""
    if len(launch.nodes) == 1:
        return ["localhost"]
    return [f"{launch.token}-{index}.{launch.token}" for index in range(len(launch.nodes))]


def container_command(launch: Launch, workload: Workload, settings: Launching) -> list[str]:
    if workload.ranks != "gpu":
        return list(workload.command)
    options = ["--allow-run-as-root", *settings.mpi_options]
    return mpirun(hosts(launch), workload, options)


def objects(launch: Launch, workload: Workload, settings: Launching, on_cordoned: bool) -> list[dict[str, Any]]:
    """Returns the objects to create. The Job comes last, so that if it exists, so does all that it needs."""
    labels, count = {LAUNCH_LABEL: launch.token}, len(launch.nodes)
    metadata = {"name": launch.token, "labels": {**labels, "app.kubernetes.io/managed-by": "gpuledger"}}
    pod = _pod(launch, workload, settings, on_cordoned)
    spec = {
        "completionMode": "Indexed",
        "completions": count,
        "parallelism": count,
        "backoffLimitPerIndex": 0,
        "template": {"metadata": {"labels": metadata["labels"]}, "spec": pod},
    }
    items: list[dict[str, Any]] = []
    if count > 1:
        service = {"clusterIP": "None", "selector": labels, "publishNotReadyAddresses": True}
        items.append({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service})
    if _needs_sshd(launch, workload):
        items.append({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": _generate_keys()})
    return [*items, {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}]


def is_tolerated(taint: dict[str, Any], settings: Launching, on_cordoned: bool) -> bool:
    """Returns whether the tests' pods can be placed on a node that has this taint."""
    pod = _merge({"tolerations": _own_tolerations(settings, on_cordoned)}, settings.pod)
    given = pod["tolerations"] if isinstance(pod["tolerations"], list) else []
    return taint["effect"] == "PreferNoSchedule" or any(
        (one.get("key") or taint["key"]) == taint["key"]
        and (one.get("effect") or taint["effect"]) == taint["effect"]
        and (one.get("operator") == "Exists" or one.get("value", "") == taint.get("value", ""))
        for one in given
        if isinstance(one, dict)
    )


def _own_tolerations(settings: Launching, on_cordoned: bool) -> list[dict[str, str]]:
    keys = [settings.gpu_resource, *(["node.kubernetes.io/unschedulable"] if on_cordoned else [])]
    return [{"key": key, "operator": "Exists"} for key in keys]


def _needs_sshd(launch: Launch, workload: Workload) -> bool:
    return workload.ranks == "gpu" and len(launch.nodes) > 1


def _pod(launch: Launch, workload: Workload, settings: Launching, on_cordoned: bool) -> dict[str, Any]:
    command = container_command(launch, workload, settings)
    volumes: list[dict[str, Any]] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    mounts: list[dict[str, Any]] = [{"name": "shm", "mountPath": "/dev/shm"}]
    if _needs_sshd(launch, workload):
        command = ["sh", "-c", _MPI, "sh", " ".join(hosts(launch)), *command]
        volumes.append({"name": "keys", "secret": {"secretName": launch.token}})
        mounts.append({"name": "keys", "mountPath": _KEYS, "readOnly": True})
    elif workload.ranks == "once" and len(launch.nodes) > 1:
        command = ["sh", "-c", _IN_FIRST_POD, "sh", *command]
    elif len(launch.nodes) > 1 and any(hosts(launch)[0] in argument for argument in command):
        command = ["sh", "-c", _AWAIT_LEADER, "sh", hosts(launch)[0], *command]
    container = {
        "name": CONTAINER,
        "image": workload.image,
        "command": list(map(_literal, command)),
        "env": [{"name": name, "value": _literal(value)} for name, value in workload.env.items()],
        "resources": {"limits": {settings.gpu_resource: str(workload.gpus_per_node)}},
        "volumeMounts": mounts,
    }
    # A field can be matched against only one value a term.
    terms = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]} for node in launch.nodes]
    apart = {"labelSelector": {"matchLabels": {LAUNCH_LABEL: launch.token}}, "topologyKey": "kubernetes.io/hostname"}
    pod = {
        "restartPolicy": "Never",
        "subdomain": launch.token,
        "automountServiceAccountToken": False,
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}},
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]},
        },
        "tolerations": _own_tolerations(settings, on_cordoned),
        "volumes": volumes,
        "containers": [_merge(container, settings.container)],
    }
    return dict(_merge(pod, settings.pod))


def _merge(ours: Any, theirs: Any) -> Any:
    """Lays the plan's part of a manifest over ours.

    Mappings are merged, lists are joined, and other values replaced.
    """
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: _merge(ours.get(key), value) for key, value in theirs.items()}
    return ours + theirs if isinstance(ours, list) and isinstance(theirs, list) else theirs


def _literal(text: str) -> str:
    """Escapes text in which the kubelet would otherwise expand $(NAME)."""
    return text.replace("$", "$$")


def _generate_keys() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        run_client(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", f"{folder}/key"])
        return {name: Path(folder, name).read_text() for name in ("key", "key.pub")}
