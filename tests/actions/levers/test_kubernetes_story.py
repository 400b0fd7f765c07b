"""From readings to the scheduler and back, on the real control plane and with exactly the chart's rights."""

import pytest

from tests.actions.levers.lab import SOURCE, Lab, define
from tests.actions.levers.story import Story, settings_of
from tests.actions.stand_ins import idle
from tests.scenario import MINUTE, Recording

GPU = {"nvidia.com/gpu": 1}


@pytest.fixture
def labs():
    define("kubeflow.*", "*localqueues*")
    made = Lab(), Lab()
    yield made
    for lab in made:
        lab.remove()


def test_idle_work_is_stopped_and_a_budget_is_held_although_the_service_keeps_dying(labs, books, hook, monkeypatch):
    lab, spender = labs
    for own, node, gpus in ((lab, "n1", 4), (lab, "dark", 1), (lab, "roomy", 2), (spender, "n1", 1)):
        own.add_node(node, gpus)
    lab.make("Deployment", "web", lab.replicas("web"))
    lab.notebook("notebook")
    lab.make("Deployment", "outage", lab.replicas("outage", node="dark"))
    lab.make("Deployment", "pause", lab.replicas("pause"))
    lab.make("Deployment", "exempt", lab.replicas("exempt", annotations={"gpuledger.io/exempt": "true"}))
    lab.make("StatefulSet", "reused", lab.replicas("reused", node="roomy"))
    spender.make("LocalQueue", "main", {"clusterQueue": "all"})
    spender.submit("train", "n1")
    lab.grant(books, settings_of(lab.namespace, spender.namespace, 0.1) + SOURCE)
    pods = {name: lab.members(name)[0].name for name in ("web", "notebook", "pause", "exempt", "reused", "outage")}
    lab.start(*pods.values())
    spender.start("train")

    def record(now):
        recording, zero = Recording(), story.zero
        works_from = {"pause": zero + 5 * MINUTE, "reused": zero + 7 * MINUTE}
        for card, (name, pod) in enumerate(pods.items()):
            end = min(now, zero + 4 * MINUTE) if name == "outage" else now
            node = {"outage": "dark", "reused": "roomy"}.get(name, "n1")

            def util(at, name=name):
                return 90 * (at >= works_from.get(name, now))

            idle(recording, card, zero, end, f"{lab.namespace}/{pod}", util, node=lab.node(node))
        # By the two clocks, the old and the new pod of one name overlap, and need a card each.
        idle(recording, 8, zero, now, None, node=lab.node("roomy"))
        return [idle(recording, 9, zero, now, f"{spender.namespace}/train", 90, node=spender.node("n1"))]

    def is_held():
        policy = spender.read("localqueue", "main")["spec"]["stopPolicy"]
        spender.cluster.until(lambda: spender.admits(GPU) == (policy == "None"))
        return policy == "Hold"

    story = Story(books, monkeypatch, record)
    assert story.at(4) == {name: ["warned"] for name in pods if name != "exempt"}, story.last
    assert not story.writes and not is_held()

    lab.kubectl("delete", "statefulset/reused", "pod/reused-0", "--force", "--grace-period=0")
    lab.make("StatefulSet", "reused", lab.replicas("reused", node="roomy"))
    lab.start(lab.members("reused")[0].name)
    story.at(7)
    stages = story.at(9)
    assert {name for name in stages if "applied" in stages[name]} == {"web", "notebook", "main", spender.namespace}, (
        story.last
    )
    assert "kubeflow-resource-stopped" in lab.read("notebook", "notebook")["metadata"]["annotations"]
    replicas = {
        one["metadata"]["name"]: one["spec"]["replicas"]
        for one in lab.cluster.get("deployments,statefulsets", lab.namespace)
    }
    assert replicas == dict.fromkeys(pods, 1) | {"web": 0}
    assert is_held() and lab.admits(GPU) and "deletionTimestamp" not in spender.get("train")["metadata"]

    books.configure(settings_of(lab.namespace, spender.namespace, 100) + SOURCE)
    story.at(10, reads_sources=False)
    story.at(12, reads_sources=False)
    stages = story.at(14, reads_sources=False)
    assert stages["main"] == stages[spender.namespace] == ["undone"] and not is_held()
    assert list(story.writes.values()) == [1] * 6
    assert any("will scale it from 1 replica to 0" in text and "/web " in text for text in hook.texts("/"))
