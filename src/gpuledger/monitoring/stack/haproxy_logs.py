"""Renders the configuration with which Grafana Alloy ships HAProxy's access log to Loki, and the LogQL that reads it.

Whoever can query Loki sees every tenant's lines, so no client address, path or header is shipped.
"""

from gpuledger.monitoring.stack.documents import NOTICE
from gpuledger.monitoring.stack.rules.promql import quoted

# This reads HAProxy's HTTP log format. A backend is named `be_http:NAMESPACE:route` on OpenShift, and
# `NAMESPACE_service_port` by the ingress controllers. A client's own text comes after a quote or a brace, and the
# pattern never looks past the first of those.
LINE = (
    r'^[^"{]*?:\d+ \[[^\]]+\] \S+ '
    r"(?P<request>(?:be_[a-z_]+:)?(?P<namespace>[a-z0-9-]+)[^ /]*/\S+ (?:-?\d+/){4}\+?\d+ -?\d+ \+?\d+) "
)
# A shipped line looks like this: vision_api_http/pod-1 0/0/1/240/245 200 1834
FIELDS = "pattern `<backend>/<_> <_>/<_>/<_>/<_>/<milliseconds> <status> <_>`"
JOB = "haproxy"

_FROM_PODS = """\
discovery.kubernetes "haproxy" {{
  role = "pod"
  namespaces {{
    names = [{namespace}]
  }}
}}

loki.source.kubernetes "haproxy" {{
  targets    = discovery.kubernetes.haproxy.targets
  forward_to = [loki.process.haproxy.receiver]
}}
"""
_FROM_A_FILE = """\
loki.source.file "haproxy" {{
  targets       = [{{"__path__" = {path}}}]
  tail_from_end = true
  forward_to    = [loki.process.haproxy.receiver]
}}
"""
_TO_LOKI = """\
loki.process "haproxy" {{
  stage.static_labels {{
    values = {{"job" = {job}, "cluster" = {cluster}}}
  }}
  stage.regex {{
    expression = {line}
  }}
  stage.labels {{
    values = {{"namespace" = ""}}
  }}
  stage.match {{
    selector = {unread}
    action   = "drop"
  }}
  stage.output {{
    source = "request"
  }}
  forward_to = [loki.write.haproxy.receiver]
}}

loki.write "haproxy" {{
  endpoint {{
    url = {url}
  }}
}}
"""


def config_for_pods(namespace: str, cluster: str, loki_url: str) -> str:
    return _config(_FROM_PODS.format(namespace=quoted(namespace)), cluster, loki_url)


def config_for_file(path: str, cluster: str, loki_url: str) -> str:
    return _config(_FROM_A_FILE.format(path=quoted(path)), cluster, loki_url)


def _config(source: str, cluster: str, loki_url: str) -> str:
    texts = {
        "job": JOB,
        "cluster": cluster,
        "line": LINE,
        "unread": f'{{job="{JOB}", namespace=""}}',
        "url": f"{loki_url.rstrip('/')}/loki/api/v1/push",
    }
    shipping = _TO_LOKI.format(**{name: quoted(text) for name, text in texts.items()})
    return "\n".join([NOTICE.replace("#", "//"), source, shipping])
