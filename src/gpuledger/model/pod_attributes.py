"""What well-known labels and annotations say about a pod: its owner, its queue and its user."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class OwnerLabel(NamedTuple):
    """A label by which a controller names what the user submitted, where owner references do not lead there."""

    label: str
    kind: str
    made_of: tuple[str, ...]
    """The kinds that the controller makes. On a pod of any other kind, the label was only copied, and is ignored."""
    kind_label: str = ""
    """A label that gives the kind, for a controller that has several."""
    only_with: str = ""
    """A label that the pod must also have."""


NOTEBOOK_LABEL = "notebook-name"
_JOB_SET = "jobset.sigs.k8s.io/jobset-name"
# An owner comes after those that it is made of. The pods of a PyTorchJob and its like refer to it directly.
OWNER_LABELS = (
    OwnerLabel(_JOB_SET, "JobSet", ("Job",)),
    OwnerLabel(_JOB_SET, "TrainJob", ("JobSet",), only_with="trainer.kubeflow.org/trainjob-ancestor-step"),
    OwnerLabel("ray.io/cluster", "RayCluster", ()),
    OwnerLabel("ray.io/originated-from-cr-name", "", ("RayCluster", "Job"), kind_label="ray.io/originated-from-crd"),
    OwnerLabel("leaderworkerset.sigs.k8s.io/name", "LeaderWorkerSet", ("StatefulSet",)),
    OwnerLabel("serving.kserve.io/inferenceservice", "InferenceService", ("ReplicaSet", "Deployment", "Revision")),
    OwnerLabel(NOTEBOOK_LABEL, "Notebook", ("StatefulSet",)),
    OwnerLabel("workflows.argoproj.io/workflow", "Workflow", ()),
)

# Some servers give label values in lower case, and these are the kinds whose usual case is then restored.
_KINDS = (
    *("Job", "CronJob", "ReplicaSet", "Deployment", "StatefulSet", "DaemonSet", "Revision", "AppWrapper"),
    *("PyTorchJob", "TFJob", "MPIJob", "JAXJob", "XGBoostJob", "PaddleJob", "RayJob", "RayService", "SparkApplication"),
    *(row.kind for row in OWNER_LABELS),
)
_KIND_BY_LOWER_CASE = {kind.lower(): kind for kind in _KINDS}

# The first of these keys that a pod has names its queue. Kueue's cluster queue comes first, because it has the quota.
QUEUE_SOURCES = (
    "label:kueue.x-k8s.io/cluster-queue-name",
    "label:kueue.x-k8s.io/local-queue-name",
    "label:kueue.x-k8s.io/queue-name",
    "label:kai.scheduler/queue",
    "label:runai/queue",
    "label:volcano.sh/queue-name",
    "annotation:scheduling.volcano.sh/queue-name",
)

# These give a serving pod's pool and model, where its token counters do not.
ROLE_LABEL, MODEL_LABEL = "llm-d.ai/role", "llm-d.ai/model"

# JupyterHub's annotation has the user's real name, and its label only a form of it that fits a label.
USER_SOURCES = (
    "annotation:hub.jupyter.org/username",
    "label:hub.jupyter.org/username",
)
# Kubeflow's dashboard puts this annotation on each Notebook that it makes.
NOTEBOOK_CREATOR = "notebooks.kubeflow.org/creator"
# Kubeflow gives each user a namespace, called a profile. This label marks one, and the annotation says whose it is.
PROFILE_LABEL, PROFILE_VALUE, PROFILE_OWNER = "app.kubernetes.io/part-of", "kubeflow-profile", "owner"


def usual_kind(kind: str) -> str:
    """Returns a well-known kind of owner as Kubernetes spells it, and any other as it came."""
    return _KIND_BY_LOWER_CASE.get(kind.lower(), kind)


def list_owners(
    direct: str | None, label_of: Callable[[str], str | None], referenced: Callable[[str], Sequence[str]]
) -> list[str]:
    """Returns a pod's owners from the nearest to the topmost, which is what the user submitted.

    `direct` is the pod's owner reference, and `label_of` gives one of its labels. `referenced` gives an owner and those
    that its own references lead to.
    """
    owners = list(referenced(direct)) if direct else []
    for row in OWNER_LABELS:
        name, kind = label_of(row.label), row.kind or (row.kind_label and label_of(row.kind_label))
        fits = not owners or owners[-1].partition("/")[0] in row.made_of
        if name and kind and fits and (not row.only_with or label_of(row.only_with)):
            owners += referenced(f"{usual_kind(kind)}/{name}")
    return owners
