"""Notices a device that slows its clock while it is measured."""

from __future__ import annotations

from statistics import median

from pytest_opprof.record.devices.base import Device

_THROTTLED_BELOW = 0.9


class ClockWatch:
    def __init__(self) -> None:
        self._readings_mhz: list[int] = []

    def read(self, device: Device) -> None:
        if mhz := device.clock_mhz():
            self._readings_mhz.append(mhz)

    def notes(self) -> list[str]:
        """A clock that is still rising, or dips once, is not throttled."""
        if len(self._readings_mhz) < 4:
            return []
        top_mhz = max(self._readings_mhz)
        later_mhz = median(self._readings_mhz[self._readings_mhz.index(top_mhz) :])
        if later_mhz >= _THROTTLED_BELOW * top_mhz:
            return []
        return [
            f"the device's clock fell from {top_mhz} to {later_mhz:.0f} MHz, so it may be "
            "throttled; let it cool, or lock its clocks"
        ]
