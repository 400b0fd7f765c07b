"""Finds the pods that hold this node's GPUs, from the kubelet's pod-resources socket."""

import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from gpuledger.agent.grpc_call import call_with_no_arguments
from gpuledger.agent.observations import Device, Fault, FaultCode, Holder
from gpuledger.core.protobuf import MessageTable, define_messages

_LIST = "/v1.PodResourcesLister/List"
_TIMEOUT_SECONDS = 1.5
# Pods outlive a restart of the kubelet, so its last answer stays in use for this long.
_STALE_AFTER_SECONDS = 300
_DRA_DRIVER = "gpu.nvidia.com"
# These are the fields that we read of k8s.io/kubelet/pkg/apis/podresources/v1/api.proto.
_MESSAGES: MessageTable = {
    "ListPodResourcesResponse": {"pod_resources": (1, ["PodResources"])},
    "PodResources": {"name": (1, "string"), "namespace": (2, "string"), "containers": (3, ["ContainerResources"])},
    "ContainerResources": {
        "name": (1, "string"),
        "devices": (2, ["ContainerDevices"]),
        "dynamic_resources": (5, ["DynamicResource"]),
    },
    "ContainerDevices": {"resource_name": (1, "string"), "device_ids": (2, ["string"])},
    "DynamicResource": {"claim_resources": (4, ["ClaimResource"])},
    "ClaimResource": {"driver_name": (2, "string")},
}


class Pods:
    """The kubelet's latest list of pods with GPUs. `known` is false while there is no recent list."""

    def __init__(self, socket: Path, logs_folder: Path) -> None:
        self.known = False
        self._socket, self._logs_folder = socket, logs_folder
        self._reply_type = define_messages(_MESSAGES)["ListPodResourcesResponse"]
        self._answered = 0.0
        self._by_device_id: dict[str, list[Holder]] = {}
        self._with_claims: list[Holder] = []
        self._names: dict[str, Holder] = {}
        self._uids: dict[Holder, str] = {}

    def refresh(self, faults: list[Fault]) -> None:
        try:
            reply = call_with_no_arguments(self._socket, _LIST, _TIMEOUT_SECONDS)
            self._store_pods(self._reply_type.FromString(reply).pod_resources)
            self.known, self._answered = True, time.monotonic()
        except (OSError, DecodeError) as error:
            cause = getattr(error, "strerror", None) or error
            message = f"The kubelet gives no list of pods on {self._socket}: {cause}. Check --kubelet-socket."
            faults.append(Fault(FaultCode.KUBELET_UNREACHABLE, message))
            if time.monotonic() - self._answered > _STALE_AFTER_SECONDS:
                self.known = False
                self._store_pods(())
        self._names = dict(self._logged_pods())

    def holding(self, device: Device, running_uids: Collection[str]) -> dict[Holder, str | None]:
        """Returns each holder of a device with its pod's uid.

        `running_uids` come from the cgroups of the device's processes.
        """
        holders = [holder for name in _ids_of(device) for holder in self._by_device_id.get(name, ())]
        running = {self._names[uid]: uid for uid in running_uids if uid in self._names}
        # A DRA driver names a claim's devices as it likes, so only a running process shows which device a pod got.
        holders += [holder for holder in self._with_claims if holder.workload in running]
        workloads = {holder.workload for holder in holders}
        if not self._names and len(workloads) == len(running_uids) == 1:
            running = dict(zip(workloads, running_uids, strict=True))
        for workload in workloads:
            logged = [uid for uid, name in self._names.items() if name == workload]
            if uid := running.get(workload) or (logged[0] if len(logged) == 1 else None):
                self._uids[workload] = uid
        return {holder: self._uids.get(holder.workload) for holder in holders}

    def _store_pods(self, pods: Any) -> None:
        """Replaces the stored holders with those in a reply of the kubelet."""
        self._by_device_id, self._with_claims = {}, []
        for pod in pods:
            for container in pod.containers:
                holder = Holder(None, pod.namespace, pod.name, container.name)
                ours = (devices for devices in container.devices if devices.resource_name.startswith("nvidia.com/"))
                for device_id in (device_id for devices in ours for device_id in devices.device_ids):
                    # NVIDIA's plugin marks a time-slice replica with ::n, and GKE's with /vgpuN.
                    name, *replica = re.split(r"::|/vgpu", device_id, maxsplit=1)
                    own = holder._replace(replica=replica[0] if replica else None)
                    self._by_device_id.setdefault(name, []).append(own)
                claims = (claim for dynamic in container.dynamic_resources for claim in dynamic.claim_resources)
                if any(claim.driver_name == _DRA_DRIVER for claim in claims):
                    self._with_claims.append(holder)
        listed = {holder.workload for own in (*self._by_device_id.values(), self._with_claims) for holder in own}
        self._uids = {workload: uid for workload, uid in self._uids.items() if workload in listed}

    def _logged_pods(self) -> Iterator[tuple[str, Holder]]:
        """Yields each pod's uid and name.

        The socket gives no uids, but each pod's log folder is named namespace_name_uid.
        """
        with suppress(OSError):
            for folder in self._logs_folder.iterdir():
                # A static pod has a hash there, which is not its uid in the API.
                if len(parts := folder.name.split("_")) == 3 and "-" in parts[2]:
                    yield parts[2], Holder(None, parts[0], parts[1])


def _ids_of(device: Device) -> tuple[str, ...]:
    """Returns the ids by which a device plugin may list a device."""
    if device.slice_id is None:
        return device.uuid, f"nvidia{device.minor}"
    return *device.slice_uuids, f"nvidia{device.minor}/gi{device.slice_id}"
