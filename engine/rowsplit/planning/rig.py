"""Rig files: hardware described in TOML, so that one can plan for it without owning it.

Keys, names and units are read in any letter case. Units are in the keys: sizes in powers of 2, rates in 10.
"""

import json
import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, model_validator

from rowsplit import nvidia
from rowsplit.device import Device
from rowsplit.device_spec import host_of, kind_of, parse_spec
from rowsplit.errors import InputError
from rowsplit.options import size_bytes
from rowsplit.planning.cards import rig_tables
from rowsplit.planning.hardware import DeviceProfile, HardwareProfile, typical_link, typical_profile
from rowsplit.text_file import toml_text
from rowsplit_partition.cost import DeviceSpeed, Link

VERSION = 1
_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class Rig:
    """A machine that is described, and need not be present."""

    devices: tuple[Device, ...]
    profile: HardwareProfile

    def profile_for(self, transport: str) -> HardwareProfile:
        """Its own links are the best it has. Through the host, a byte goes up one link and down another."""
        if transport not in ("host", "staged"):
            return self.profile
        links = []
        for ends, link in self.profile.links:
            gpus = [device for device in self.devices if device.name in ends and device.kind == "gpu"]
            if len(gpus) > 1:
                rate = min(self.profile.devices[gpu.name].host_link_bytes_per_second for gpu in gpus) / 2
                usual = typical_link(gpus[:2], "arena" if transport == "host" else transport)
                link = Link(
                    max(link.latency_seconds, usual.latency_seconds), min(link.bytes_per_second, rate)
                )
            links.append((ends, link))
        return replace(self.profile, links=tuple(links))


def _unquoted(value: Any) -> Any:
    return float(value) if isinstance(value, str) and re.fullmatch(r" *[0-9]+(\.[0-9]+)? *", value) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _names(words: list[str]) -> list[str]:
    with suppress(InputError):
        return [name for group in parse_spec("+".join(words)) for name in group]
    raise ValueError


def _size(value: Any) -> int:
    # A bare 24 is surely not bytes, and it is not for us to guess what it is.
    with suppress(InputError):
        if isinstance(value, str) and re.search("[a-z]", value.lower()):
            return size_bytes(value)
    raise ValueError


# A field's description is what a refusal says that it takes.
_NUMBER = Field(strict=True, ge=1e-9, le=1e12, description="a number above zero")
_Number = Annotated[float, _NUMBER, BeforeValidator(_unquoted)]
_Whole = Annotated[float, Field(strict=True, le=1 << 16, multiple_of=1), BeforeValidator(_unquoted)]
_Count = Annotated[_Whole, Field(ge=1, description="a whole number from 1 to 65536")]
_Size = Annotated[int, BeforeValidator(_size), Field(description='a size with its unit, like "24G"')]
_Words = Annotated[list[Annotated[str, AfterValidator(str.lower)]], BeforeValidator(_listed)]
_Names = Annotated[
    _Words, AfterValidator(_names), Field(description='devices, like "gpu0", "gpu[0-3]" or "a:gpu0+b:gpu0"')
]


class _Table(BaseModel, extra="forbid", str_strip_whitespace=True):
    @model_validator(mode="before")
    @classmethod
    def _in_lower_case(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        lowered = {key.strip().lower(): value for key, value in fields.items()}
        if len(lowered) < len(fields):
            raise ValueError("has a key twice, in different letter cases; remove one")
        return lowered


class _DeviceTable(_Table):
    """A default of zero or of nothing stands for a value that depends on the kind of device."""

    name: _Names
    memory: _Size
    bandwidth_gb_s: _Number
    tflop_s: _Number
    label: str = Field("", pattern=r"^[^\x00-\x1f\x7f-\x9f]*$", description="one line of text in quotes")
    driver: Annotated[
        Literal["cuda", "opencl", "reference"] | None, BeforeValidator(lambda name: str(name).strip().lower())
    ] = Field(None, description='"cuda" or "opencl"')
    units: _Count = 0
    sm: _Whole = Field(0, ge=0, description="a whole number from 0 to 65536")
    kernel_us: _Number = 0
    reserve: _Size = 0
    max_allocation: _Size = 0
    local_memory: _Size = 0
    max_group_size: _Count = 0
    unified_memory: bool = Field(False, description="true or false")
    host_link_gb_s: _Number = 0
    features: _Words | None = Field(None, description="text in quotes, or a list of such")

    @model_validator(mode="after")
    def _has_a_fit_driver(self) -> "_DeviceTable":
        for kind, unfit, takes in (("cpu", "cuda", '"opencl"'), ("gpu", "reference", '"cuda" or "opencl"')):
            if self.driver == unfit and kind in map(kind_of, self.name):
                raise ValueError(f"has driver = {unfit!r}; it takes {takes}")
        return self

    def described(self, name: str) -> tuple[Device, DeviceProfile]:
        on_cpu = kind_of(name) == "cpu"
        driver = self.driver or ("opencl" if on_cpu else "cuda")
        sm = int(self.sm) if "sm" in self.model_fields_set else {"cuda": 80}.get(driver, 0)
        features = ["clang", "x86_linux", "avx2"] * on_cpu if self.features is None else self.features
        device = Device(
            name,
            "cpu" if on_cpu else "gpu",
            driver,
            self.label or f"{self.bandwidth_gb_s:g} GB/s {kind_of(name).upper()}",
            units=int(self.units) or (16 if on_cpu else 64),
            memory_bytes=self.memory,
            max_allocation_bytes=self.max_allocation or self.memory,
            local_bytes=self.local_memory or nvidia.shared_bytes(sm),
            max_group_size=int(self.max_group_size) or (1024 if sm else 256),
            sm=sm,
            features=tuple(features),
            unified_memory=self.unified_memory and not on_cpu,
        )
        typical = typical_profile(device)
        kernel_seconds = self.kernel_us / 1e6 or typical.speed.kernel_seconds
        speed = DeviceSpeed(self.bandwidth_gb_s * 1e9, self.tflop_s * 1e12, kernel_seconds)
        reserve, host_link = self.reserve or typical.reserve_bytes, self.host_link_gb_s * 1e9
        return device, DeviceProfile(
            speed, reserve, device.units, "rig", host_link_bytes_per_second=host_link
        )


class _LinkTable(_Table):
    between: _Names
    latency_us: _Number
    bandwidth_gb_s: _Number


class _RigFile(_Table):
    version: Annotated[float, Field(ge=VERSION, le=VERSION), BeforeValidator(_unquoted)] = Field(
        description=f"{VERSION} in this release of rowsplit"
    )
    device: Annotated[list[_DeviceTable], BeforeValidator(_listed)] = Field(
        [], description="tables that each begin with [[device]]"
    )
    link: Annotated[list[_LinkTable], BeforeValidator(_listed)] = Field(
        [], description="tables that each begin with [[link]]"
    )


def example_rigs() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in (files(__package__) / "rigs").iterdir())


def read_rig(name: str) -> Rig:
    """A file; or else one of the examples by its name; or else a list of cards, like `2x3090,ram=128G`."""
    try:
        path = Path(name).expanduser()
        example = name.lower().removesuffix(".toml")
        source = files(__package__) / "rigs" / f"{example}.toml"
        with (source if example in example_rigs() and not path.exists() else path).open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except (OSError, RuntimeError, ValueError) as error:
        if isinstance(error, FileNotFoundError) and not re.search(r"(?i)/|\.toml$", name):
            return _estimated(name)
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"The rig {name} cannot be read ({reason}); "
            f"give a TOML file, or one of {', '.join(example_rigs())}."
        ) from None
    if len(data) > _MOST_BYTES:
        raise InputError(f"The rig {name} is over 1 MiB; give a TOML file that describes devices.")
    text = toml_text(data, name)
    try:
        return _rig(name, _RigFile.model_validate(tomllib.loads(text)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"The rig {name} is not TOML: {error}; correct it.") from None
    except ValidationError as error:
        raise InputError(f"The rig {name}{_mistake(error)}.") from None


def _estimated(name: str) -> Rig:
    rig = _rig(name, _RigFile.model_validate({"version": VERSION, **rig_tables(name, example_rigs())}))
    profiles = {key: replace(profile, source="estimate") for key, profile in rig.profile.devices.items()}
    return Rig(rig.devices, HardwareProfile(profiles, rig.profile.links))


def _mistake(error: ValidationError) -> str:
    # A later version explains unknown keys, and a misspelt key explains a missing one, so they come first.
    found = min(error.errors(), key=lambda e: (e["loc"] != ("version",), e["type"] != "extra_forbidden"))
    place, path = "", found["loc"]
    table: type[_Table] = _RigFile
    if len(path) > 1 and found["type"] != "model_type":
        table = _DeviceTable if path[0] == "device" else _LinkTable
        place, path = f", in {path[0]} {int(path[1]) + 1},", path[2:]
    if not path:
        return f"{place} {found['ctx']['error']}"
    key = str(path[0])
    if found["type"] == "extra_forbidden":
        return f"{place} has the unknown key {key!r:.40}; the keys are {', '.join(table.model_fields)}"
    if found["type"] == "missing":
        first_line = f" has no format version; begin it with the line version = {VERSION}"
        return first_line if key == "version" else f"{place} lacks {key}; add it"
    return f"{place} has {key} = {found['input']!r:.40}; it takes {table.model_fields[key].description}"


def _rig(rig: str, file: _RigFile) -> Rig:
    devices: dict[str, Device] = {}
    profiles = {}
    for at, table in enumerate(file.device, 1):
        for name in table.name:
            if name in devices:
                raise InputError(
                    f"The rig {rig}, in device {at}, describes {name} a second time; "
                    "give each device one table."
                )
            devices[name], profiles[name] = table.described(name)
    if not devices:
        raise InputError(f"The rig {rig} has no device; add a [[device]] table.")
    links = []
    for at, link in enumerate(file.link, 1):
        if unknown := sorted({*link.between} - devices.keys()):
            raise InputError(
                f"The rig {rig}, in link {at}, joins {unknown[0]}, which it does not describe; "
                "add a [[device]] for it."
            )
        links.append((frozenset(link.between), Link(link.latency_us / 1e6, link.bandwidth_gb_s * 1e9)))
    profile = HardwareProfile(profiles, tuple(links))
    for name, device in devices.items():
        here = [other for other in devices.values() if host_of(other.name) == host_of(name)]
        ram = max((d.memory_bytes for d in here if d.kind == "cpu" or d.unified_memory), default=0)
        devices[name] = replace(device, host_bytes=ram)
        if device.kind == "gpu" and not profiles[name].host_link_bytes_per_second:
            to_cpu = next((profile.between(name, d.name) for d in here if d.kind == "cpu"), None)
            rate = to_cpu.bytes_per_second if to_cpu else typical_profile(device).host_link_bytes_per_second
            profiles[name] = replace(profiles[name], host_link_bytes_per_second=rate)
    return Rig(tuple(devices.values()), profile)


def rig_text(rig: Rig) -> str:
    lines = [f"version = {VERSION}"]
    for device in rig.devices:
        profile = rig.profile.devices[device.name]
        speed = profile.speed
        fields = {
            "name": device.name,
            "label": device.label,
            "driver": device.driver,
            "memory": _size_text(device.memory_bytes),
            "bandwidth_gb_s": _rounded(speed.bytes_per_second / 1e9),
            "tflop_s": _rounded(speed.flops_per_second / 1e12),
            "kernel_us": _rounded(speed.kernel_seconds * 1e6),
            "reserve": _size_text(profile.reserve_bytes),
            "units": device.units,
            "sm": device.sm,
            "max_allocation": _size_text(device.max_allocation_bytes),
            "local_memory": _size_text(device.local_bytes or 1),
            "max_group_size": device.max_group_size,
            "features": device.features,
        }
        if device.kind == "gpu":
            fields["unified_memory"] = device.unified_memory
            fields["host_link_gb_s"] = _rounded(profile.host_link_bytes_per_second / 1e9)
        lines += ["", "[[device]]", *(f"{key} = {json.dumps(value)}" for key, value in fields.items())]
    for ends, link in rig.profile.links:
        lines += ["", "[[link]]", f'between = "{"+".join(sorted(ends))}"']
        lines.append(f"latency_us = {_rounded(link.latency_seconds * 1e6)}")
        lines.append(f"bandwidth_gb_s = {_rounded(link.bytes_per_second / 1e9)}")
    return "\n".join(lines) + "\n"


def _rounded(number: float) -> float:
    return float(f"{number:.4g}")


def _size_text(size: int) -> str:
    power = max(power for power in range(5) if size % 1024**power == 0)
    return f"{size // 1024**power}{'BKMGT'[power]}"
