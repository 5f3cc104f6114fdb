"""Which devices an attempt may run on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kernelloop.errors import Refused, Unavailable

from .common import DeviceState


@dataclass(frozen=True)
class Place:
    lane: Literal["cpu", "cuda"]
    hardware: str | None = None
    """The full name of the one model that will do."""

    def has(self, device: DeviceState) -> bool:
        return device.kind == self.lane and self.hardware in (None, device.hardware)


def find_place(devices: Sequence[DeviceState], device: str, hardware: str | None, *, pin: bool = False) -> Place:
    """With `pin`, one model is chosen even if none was asked for, so that later times can be compared."""
    if not devices:
        raise Unavailable("No worker has reported a device yet. Try again shortly.", "no_worker")
    found = [each for each in devices if device in ("auto", each.kind, each.name)]
    if hardware:
        exact = [each for each in found if each.hardware == hardware]
        found = exact or [each for each in found if hardware.lower() in each.hardware.lower()]
    # A sick GPU still counts here: `auto` must not slip to the CPU unnoticed.
    found = [each for each in found if each.kind == "cuda"] or found
    if not found:
        wanted = ("" if device == "auto" else f" {device}") + (f" of model {hardware}" if hardware else "")
        known = ", ".join(sorted({f"{each.name} ({each.hardware})" for each in devices}))
        raise Refused(f"There is no device{wanted}. There are: {known}.", "no_such_device")
    if hardware and len(models := sorted({each.hardware for each in found})) > 1:
        raise Refused(f"{hardware} could mean {' or '.join(models)}. Name one.", "ambiguous_hardware")
    healthy = [each for each in found if each.fault is None]
    if not healthy:
        raise Unavailable(f"{found[0].name} is out of service: {found[0].fault}.", "device_sick")
    return Place(healthy[0].kind, healthy[0].hardware if hardware or pin or ":" in device else None)
