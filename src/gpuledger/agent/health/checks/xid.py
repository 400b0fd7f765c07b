"""XID errors, from the kernel log and from NVML's events. One that a program caused blames no node."""

from msgspec.structs import replace

from gpuledger.agent.health.error_codes import xid_fault
from gpuledger.agent.health.node import Node
from gpuledger.agent.health.verdicts import Outcome
from gpuledger.model.health import Check


def check(node: Node) -> Outcome:
    faults = list(node.log.faults.get(Check.XID, ()))
    logged_ms = {(fault.cause, fault.part): fault.last_ms for fault in faults}
    for card in node.driver.cards:
        for code, (first_ms, last_ms, after_ms) in card.xids.items():
            fault = xid_fault(code, card.address)
            # Where the log has the same event, it has the exact time too.
            if fault and logged_ms.get((fault.cause, fault.part), 0) < after_ms:
                evidence = f"NVML reported XID {code} for GPU {card.index}."
                faults.append(replace(fault, evidence=evidence, gpu_uuid=card.uuid, first_ms=first_ms, last_ms=last_ms))
    return Outcome(faults, [node.log.unread] if node.log.unread else [], "No XID blames the hardware.")
