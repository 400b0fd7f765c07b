"""Records what node-exporter knows of the GPUs' fabrics, and what cAdvisor knows of the pods that hold GPUs."""

from gpuledger.monitoring.stack.rules.dialects import NODE, TENANT, Dialects
from gpuledger.monitoring.stack.rules.promql import Record, by, copy_label

FABRIC_MANAGER = 'node_systemd_unit_state{name="nvidia-fabricmanager.service", state="active"}'
PORT = (*NODE, "device", "port")
PORT_STATE = "node_infiniband_state_id"
PORT_ACTIVE = 4
_POD = (*TENANT, "pod")
# cAdvisor also has a series for each pod's own cgroup, which is the sum of its containers.
_CONTAINERS = '{container!~"|POD"}'


def host_records(dialects: Dialects) -> list[Record]:
    def of_ports(expr: str) -> str:
        return dialects.of_gpus("max", PORT, expr)

    def of_gpu_pods(expr: str, *parts: str) -> str:
        # The other pods are left out first, since relabelling every container of a cluster would be slow.
        wanted = f"{expr} and on (namespace, pod) {copy_label('gpu:workload:held', 'workload', 'pod')}"
        return by("sum", _POD, dialects.of_objects("max", (*_POD, *parts), wanted))

    records = {
        "node:fabric_manager_active:bool": dialects.of_gpus("max", NODE, FABRIC_MANAGER),
        "node:infiniband_active:bool": of_ports(f"{PORT_STATE} >= bool {PORT_ACTIVE}"),
        "node:infiniband_symbol_errors:rate5m": of_ports("rate(node_infiniband_symbol_error_total[5m])"),
        "node:infiniband_receive_errors:rate5m": of_ports("rate(node_infiniband_port_errors_received_total[5m])"),
        "gpu:pod_cpu:cores": of_gpu_pods(f"rate(container_cpu_usage_seconds_total{_CONTAINERS}[5m])", "container"),
        "gpu:pod_memory:bytes": of_gpu_pods(f"container_memory_working_set_bytes{_CONTAINERS}", "container"),
    }
    for way, done in (("transmit", "transmitted"), ("receive", "received")):
        port, pod = f"rate(node_infiniband_port_data_{done}_bytes_total[5m])", f"container_network_{way}_bytes_total"
        records[f"node:infiniband_{way}:bytes_per_second"] = of_ports(port)
        records[f"gpu:pod_network_{way}:bytes_per_second"] = of_gpu_pods(f"rate({pod}[5m])", "interface")
    for way in ("reads", "writes"):
        rate = f"rate(container_fs_{way}_bytes_total{_CONTAINERS}[5m])"
        records[f"gpu:pod_disk_{way}:bytes_per_second"] = of_gpu_pods(rate, "container", "device")
    return [Record(name, expr) for name, expr in records.items()]
