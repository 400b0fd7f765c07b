"""Confines the monitors and rules that tenants make, so that they can neither forge a bill nor flood Prometheus.

Dropping our names from their scrapes would not do, since a monitor's own relabelling comes later and can give a series
any name. Only the operator's enforced label comes last. So that label marks their series, and the ledger, the rules
and the dashboards leave out whatever has it.
"""

from gpuledger.model.metrics import TENANT_MONITOR_LABEL
from gpuledger.monitoring.stack.context import RenderContext
from gpuledger.monitoring.stack.documents import Document

# A monitor with no limit gets the tenants', so those that may be large have this one in its place.
NO_LIMIT = 100_000_000
UNLIMITED_SUBCHART = {"prometheus": {"monitor": {"sampleLimit": NO_LIMIT}}}
_GROUP = "monitoring.coreos.com"
_MONITORS = ("servicemonitors", "podmonitors", "probes", "scrapeconfigs")
_POLICY = "gpuledger-sample-limit"


def trusted_namespaces(context: RenderContext) -> list[str]:
    own = context.fleet.kubernetes
    ours = (context.namespace, context.service_namespace, context.agent_namespace, own.kueue_namespace)
    return sorted({*filter(None, ours), *own.trusted_namespaces})


def server_values(context: RenderContext) -> Document:
    """Returns the part of the chart's `prometheusSpec` that confines tenants."""
    excluded = [
        {"group": _GROUP, "resource": resource, "namespace": namespace}
        for namespace in trusted_namespaces(context)
        for resource in (*_MONITORS, "prometheusrules")
    ]
    return {
        "enforcedNamespaceLabel": TENANT_MONITOR_LABEL,
        "excludedFromEnforcement": excluded,
        # `enforcedSampleLimit` would also cap kube-state-metrics, and a scrape that is over its limit is lost whole.
        "sampleLimit": context.fleet.kubernetes.tenant_sample_limit,
    }


def sample_limit_policy(context: RenderContext) -> list[Document]:
    """Returns the objects with which the API server refuses a tenant's monitor that raises its own limit."""
    limit = context.fleet.kubernetes.tenant_sample_limit
    untrusted = {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": trusted_namespaces(context)}
    writes = {
        "apiGroups": [_GROUP],
        "apiVersions": ["*"],
        "operations": ["CREATE", "UPDATE"],
        "resources": [*_MONITORS],
    }
    within_limit = {
        "expression": f"!has(object.spec.sampleLimit) || object.spec.sampleLimit <= {limit}",
        "message": f"A tenant's monitor may have a sampleLimit of {limit} at most.",
    }
    specs = {
        "ValidatingAdmissionPolicy": {
            "matchConstraints": {"namespaceSelector": {"matchExpressions": [untrusted]}, "resourceRules": [writes]},
            "validations": [within_limit],
        },
        "ValidatingAdmissionPolicyBinding": {"policyName": _POLICY, "validationActions": ["Deny"]},
    }
    return [
        {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": _POLICY}, "spec": spec}
        for kind, spec in specs.items()
    ]
