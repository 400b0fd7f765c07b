"""Compiles the stand-in NVML, and changes its cards while an agent reads them."""

import mmap
import subprocess
from ctypes import Structure, c_uint32, sizeof
from pathlib import Path


def _numbers(names):
    return [(name, c_uint32) for name in names.split()]


class _Process(Structure):
    _fields_ = _numbers("pid percent memory_mib slice_id")


class _Slice(Structure):
    _fields_ = _numbers("id size occupancy")


class Card(Structure):
    """A card starts healthy, at the PCI address 0000:91:00 plus its index in the bus.

    A `bare` card supports little, as a consumer's does. An `ampere` has no GPM.

    Every call returns `error`, and that for the MIG mode `mode_error`. With `junk`, some answers are stray bytes.
    """

    _fields_ = (
        *_numbers("lost error mode_error mps junk"),
        *_numbers("hangs bare ampere broken_sensor utilization occupancy watts throttled"),
        *_numbers("corrected uncorrected remap_pending remap_failed double_bit_pages pages_pending"),
        *_numbers("celsius memory_celsius links_down fabric_state fabric_status lanes hangs_on_ecc xid_count"),
        ("xids", c_uint32 * 8),
        *_numbers("process_count slice_count"),
        ("processes", _Process * 8),
        ("slices", _Slice * 7),
    )

    def set(self, **values):
        for name, value in values.items():
            setattr(self, name, value)
        return self

    def run(self, pid, percent=0, memory_mib=1000, slice_id=0):
        self.processes[self.process_count] = _Process(pid, percent, memory_mib, slice_id)
        self.process_count += 1
        return self

    def partition(self, *slices):
        """Each is its id, its compute slices and its occupancy."""
        self.slices[: len(slices)] = [_Slice(*one) for one in slices]
        self.slice_count = len(slices)
        return self

    def report_xid(self, xid):
        self.xids[self.xid_count] = xid
        self.xid_count += 1
        return self


class _State(Structure):
    _fields_ = (*_numbers("no_driver card_count gpm_samples generation"), ("cards", Card * 8))


def compile_library(folder: Path) -> Path:
    source = Path(__file__).with_name("stand_in_nvml.c")
    command = ["gcc", "-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-o", folder / "libnvidia-ml.so.1", source]
    subprocess.run(command, check=True)
    return folder


class Driver:
    def __init__(self, library_folder: Path, path: Path, cards: int) -> None:
        path.write_bytes(bytes(sizeof(_State)))
        with path.open("r+b") as file:
            self.state = _State.from_buffer(mmap.mmap(file.fileno(), 0))
        self.state.card_count = cards
        self.cards = self.state.cards
        for card in self.cards:
            card.set(
                watts=70, corrected=12, double_bit_pages=1, celsius=61, memory_celsius=70, fabric_state=3, lanes=16
            )
        self.environment = {"LD_LIBRARY_PATH": str(library_folder), "STAND_IN_NVML": str(path)}
