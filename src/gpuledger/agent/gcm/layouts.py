"""Arranges records as GCM writes them, on stdout and in files."""

from gpuledger.agent.gcm.fields import DEVICE_FIELDS
from gpuledger.agent.observations import Record
from gpuledger.model.metrics import AGENT_FORMAT

_MARK = dict([AGENT_FORMAT])
_GROUPS = {int: "int", bool: "int", float: "double", str: "normal"}


def stdout_arrays(window: list[Record]) -> list[list[Record]]:
    """Returns the array for each line: one for each GPU record, then one with every card's metrics and the host's.

    The health records come last in that final array, so that GCM's records keep their lines and their places.
    """
    *others, host = window
    devices = [record for record in others if record["record"] == "gpu"]
    newest = {record["gpu_id"]: record for record in devices if "slice_id" not in record}
    metrics = [
        _MARK | {"gpu_index": index} | {name: record[name] for name in DEVICE_FIELDS if name in record}
        for index, record in newest.items()
    ]
    arrays = [[record] for record in devices]
    arrays.append([*metrics, host, *(record for record in others if record["record"] != "gpu")])
    return arrays


def group_by_type(record: Record) -> Record:
    """Groups a record's fields by type. Lists and maps, which GCM's records do not have, stay at the top."""
    grouped: Record = _MARK | {"int": {}, "double": {}, "normal": {}, "tags": {}}
    for name, value in record.items():
        if type(value) not in _GROUPS:
            grouped[name] = value
        elif name not in _MARK:
            grouped[_GROUPS[type(value)]][name] = int(value) if isinstance(value, bool) else value
    return grouped
