"""Kubernetes nodes that come and go, for the tests of what they cost."""

from tests.scenario import H100, Recording, unix

STEP = 300


class Cloud(Recording):
    def __init__(self, step=STEP):
        super().__init__()
        self.step = step

    def series(self, metric, labels, value, start, end, step=STEP):
        return super().series(metric, labels, value, start, end, self.step)

    def machine(self, name, start, end, supply, gpus=8, *, cards_from=None, model=H100, **readings):
        """A listed node with the label `supply`. Its exporter starts at `cards_from`, or never if that is `end`."""
        self.node("status_capacity", gpus, start, end, name, resource="nvidia_com_gpu")
        self.node("labels", 1, start, end, name, label_supply=supply)
        for card in range(gpus):
            first = start if cards_from is None else cards_from
            self.gpu(f"{name}-{start}-{card}", first, end, node=name, model=model, **(readings or {"util": 0}))
        return self

    def job(self, name, start, end, gpus, node):
        """A pod that is seen to succeed at its end."""
        self.pod(name, start, end + self.step, gpus, node=node)
        namespace, pod = name.split("/")
        own = {"namespace": namespace, "pod": pod, "uid": f"uid-{pod}"}
        self.series("kube_pod_completion_time", own, unix(end), end, end + self.step)
        return self.series(
            "kube_pod_status_phase", own | {"phase": "Succeeded"}, lambda at: int(at >= end), start, end + self.step
        )
