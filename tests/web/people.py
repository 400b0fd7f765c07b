"""A ledger in which people have workloads of their own, in teams that they share."""

from tests.scenario import HOUR, START, Books, Recording, job_table
from tests.web.conftest import FIRST

RATE = '[[rate]]\nper_gpu_hour = "2.00"\n'
# For four hours, each on one card: pod, user and utilization. Two users have a pod `worker`.
PODS = (
    ("vision/notebook", "ana", 0),
    ("vision/worker", "ana", 80),
    ("nlp/tuning", "ana", 60),
    ("vision/bos-secret", "bo", 0),
    ("speech/worker", "bo", 50),
    ("speech/starry", "a*", 0),
)
OTHERS = ("bos-secret", "speech", "starry", "GPU-3", "GPU-4", "GPU-5", '"bo"', "7002")


def books_of_people(folder):
    """Ana holds 14 GPU-hours: 12 in three pods, of which the notebook's 4 are idle, and 2 in the job 7001."""
    start = int((FIRST - START).total_seconds())
    end, recording, hour = start + 4 * HOUR, Recording(), start // HOUR
    for card, (pod, user, util) in enumerate(PODS):
        power = {"power": lambda at, util=util: 55 + 5 * util + at // 120 % 2 * 2}
        recording.gpu(card, start, end, pod, step=120, util=util, memory=400 * util, **power)
        recording.pod(pod, start, end, uid=f"uid-{card}", labels={"hub_jupyter_org_username": user})
    jobs = job_table(f"7001,vision,1,{hour},{hour + 2},ana", f"7002,vision,1,{hour},{hour + 3},bo", more="user")
    return Books(folder, RATE).ingest(recording, jobs)
