"""How cards are divided, which Kubernetes resources stand for them, and what the waste checks assume of each."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

# The resources that stand for GPUs, as kube-state-metrics writes their names.
GPU_RESOURCE_PATTERN = r"nvidia_com_(gpu|mig_.+)(_shared)?|amd_com_gpu|amd_com_[sdtqc]px_nps\d+"
# These look like GPUs. The second kind is named for a chip or a model, as those passed through to virtual machines are.
GPU_LIKE_PATTERN = r".*gpu.*|nvidia_com_(([a-z]{1,2}[0-9]|grid|nvidia|tesla|quadro|rtx|geforce).*)"
# The network devices that go with GPUs are often named after them.
NOT_A_GPU = re.compile(r"rdma|gpudirect|network|sriov|roce|imex|compute.?domain|(^|[^a-z])(nic|ib|net)(?![a-z])", re.I)
# No other card has these, so they tell the share where the model is not known.
_A30_PROFILES = ("1g.6gb", "2g.12gb", "4g.24gb")
_AMD_PARTITIONS = {"dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}
_MIG_PROFILE = re.compile(r"(\d{1,9})g[._]", re.IGNORECASE)
# The models, as patterns of upper-case names, whose cards do not have the usual number of MIG slices.
MIG_SLICES = {r"A30(?![0-9A-Z])|RTX.?PRO.?6000": 4, r"RTX.?PRO.?(4500|5000)": 2}
USUAL_MIG_SLICES = 7
# The `slices_per_card` setting: globs of model names, each with its count.
SliceCounts = tuple[tuple[str, int], ...]


@lru_cache(maxsize=4096)
def label_key(name: str) -> str:
    """Returns a Kubernetes name as kube-state-metrics writes it: `app.io/teamName` becomes `app_io_team_name`."""
    return re.sub(r"([a-z0-9])([A-Z])", r"\1_\2", re.sub(r"[^a-zA-Z0-9_]", "_", name)).lower()


@lru_cache(maxsize=4096)
def slices_in_card(gpu_model: str, configured: SliceCounts = ()) -> int:
    """Returns how many of the smallest MIG slices make up one card of a model."""
    if count := configured_slices(gpu_model, configured):
        return count
    counts = (count for pattern, count in MIG_SLICES.items() if re.search(pattern, gpu_model.upper()))
    return next(counts, USUAL_MIG_SLICES)


def configured_slices(gpu_model: str, configured: SliceCounts) -> int | None:
    """Returns the count of slices that the settings give for a model, if they give one."""
    return next(
        (
            count
            for glob, count in configured
            if fnmatchcase(normalize_model_name(gpu_model), normalize_model_name(glob))
        ),
        None,
    )


def normalize_model_name(gpu_model: str) -> str:
    """Returns a model's name without what differs between sources, such as a hyphen for a space."""
    return re.sub(r"[ _-]+", "-", gpu_model.lower())


@lru_cache(maxsize=4096)
def slice_share(profile: str, gpu_model: str, configured: SliceCounts = ()) -> float:
    """Returns the part of a card that a MIG profile (`3g.40gb`) or an AMD partition mode (`cpx`) stands for.

    A profile that cannot be read is taken as the smallest slice.
    """
    model = gpu_model.upper()
    if profile == "cpx":
        usual = 6 if "MI300A" in model else 4 if "MI308" in model else 8
        return 1 / (configured_slices(gpu_model, configured) or usual)
    if profile in _AMD_PARTITIONS:
        return 1 / _AMD_PARTITIONS[profile]
    slices = slices_in_card("A30" if not model and profile in _A30_PROFILES else gpu_model, configured)
    match = _MIG_PROFILE.search(profile)
    return min(1.0, (int(match[1]) if match and int(match[1]) else 1) / slices)


def gives_size(profile: str) -> bool:
    """Tells whether a slice's profile says how large the slice is. DCGM gives `<<<NULL>>>` for one it cannot read."""
    return profile in _AMD_PARTITIONS or bool(_MIG_PROFILE.search(profile))


@lru_cache(maxsize=4096)
def profile_in(name: str) -> str:
    """Returns the slice profile in a resource or product name, or "" if the name has none."""
    if match := re.search(r"mig[-_](?:\d+c[._])?(\d+g)[._](\d+gb)", name, re.IGNORECASE):
        return f"{match[1]}.{match[2]}".lower()
    match = re.fullmatch(r"amd_com_([dtqc]px)_nps\d+", name)
    return match[1] if match else ""


def resource_share(resource: str) -> float:
    """Returns the part of a card that a unit of a resource is, where the card's model is not known."""
    return slice_share(profile_in(resource), "") if profile_in(resource) else 1.0


def profile_of_device(name: str) -> str:
    """Returns the profile in the name of a DRA device, such as `gpu-0-mig-3g40gb-9-0`, or "" if it has none."""
    match = re.search(r"-mig-(\d+g)[.-]?(\d+gb)", name.rpartition("/")[2])
    return f"{match[1]}.{match[2]}" if match else ""


class CardKind(NamedTuple):
    """What the waste checks assume of a family of GPU models."""

    pattern: str
    idle_watts: int
    """A generous estimate of the most that a card draws with a process attached and no work."""
    memory_gb: int
    """The memory of the smallest variant, unless the model's name gives the size."""
    speed: int
    """Roughly the card's dense 16-bit TFLOPS. Only the ratios between kinds are used."""
    mig_slices: int = 0


CARD_KINDS = (
    CardKind("G?B200", 260, 180, 2250, 7),
    CardKind("H200", 170, 141, 990, 7),
    CardKind("H100.(PCIE|NVL)", 110, 80, 756, 7),
    CardKind("H100|H800", 160, 80, 990, 7),
    CardKind("A100|A800", 110, 40, 312, 7),
    CardKind("A30", 60, 24, 165, 4),
    CardKind("A40", 110, 48, 150),
    CardKind("A10G?", 80, 24, 70),
    CardKind("L40S?", 120, 48, 181),
    CardKind("L4", 35, 24, 121),
    CardKind("V100S?", 80, 16, 112),
    CardKind("T4", 38, 16, 65),
    CardKind("MI300X|MI325X", 230, 192, 1307),
)
_LARGER_VARIANTS_GB = (("GB200", 186), ("H100.NVL", 94))


@lru_cache(maxsize=1024)
def kind_of(gpu_model: str) -> CardKind | None:
    """Returns what is assumed of a GPU model, or None if the model is not known."""
    name = gpu_model.upper()
    for kind in CARD_KINDS:
        if re.search(rf"(?<![A-Z0-9])({kind.pattern})(?![A-Z0-9])", name):
            named = re.search(r"(\d{1,9})GB", name.partition("MIG")[0])
            variants = (memory_gb for pattern, memory_gb in _LARGER_VARIANTS_GB if re.search(pattern, name))
            return kind._replace(memory_gb=int(named[1]) if named else next(variants, kind.memory_gb))
    return None


# The driver reports these MiB, which are less than the models' nominal sizes.
_MEMORY_MIB = {
    "H200": 143_771,
    "H100.NVL": 95_830,
    "H100|H800": 81_559,
    "L40S?|A40": 46_068,
    "L4": 23_034,
    "A10G?": 23_028,
    "A30": 24_576,
    "T4": 15_360,
}


@lru_cache(maxsize=1024)
def memory_mib_of(gpu_model: str) -> int | None:
    """Returns the memory of a model's cards, or None if the model is not known or comes in several sizes."""
    name = gpu_model.upper().partition("MIG")[0]
    named = re.search(r"(?<!\d)(\d{1,4}) ?GB(?![A-Z0-9])", name)
    named_mib = int(named[1]) * 1024 if named else None
    for pattern, mib in _MEMORY_MIB.items():
        # A virtual GPU, such as `A10-4Q`, has only some of its card's memory.
        if re.search(rf"(?<![A-Z0-9])({pattern})(?![A-Z0-9]|-\d+[ABCQ]\b)", name):
            return named_mib if named_mib and abs(named_mib - mib) > mib / 10 else mib
    return named_mib


def idle_watts_of(gpu_model: str, configured: Mapping[str, float]) -> float | None:
    """Returns the most power that a model draws when idle: the settings' figure, else the built-in one, else None."""
    for glob, watts in configured.items():
        if fnmatchcase(gpu_model.lower(), glob.lower()):
            return watts
    kind = kind_of(gpu_model)
    return kind.idle_watts if kind else None
