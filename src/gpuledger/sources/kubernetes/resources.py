"""The table of all that is read from the API server. A test holds the chart's permissions to it."""

from typing import Any

from gpuledger.sources.kubernetes.objects import Resource
from gpuledger.sources.kubernetes.pods import PODS

RESOURCES: tuple[Resource[Any], ...] = (PODS,)
