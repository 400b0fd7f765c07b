"""What to say of the series that a tenant's own monitor or rule made. They can say anything, so no bill uses them."""

from collections.abc import Iterable

from gpuledger.core.findings import some_of

HOW_TO_TRUST = (
    "If only admins can write in such a namespace, add it to kubernetes.trusted_namespaces in the fleet's "
    "description, and render and apply the stack again."
)


def describe_tenants_series(namespaces: Iterable[str]) -> str:
    return (
        f"Monitors or rules in {some_of(namespaces)} make series with names that gpuledger reads. They are left out, "
        "since a tenant could forge its bill with them."
    )
