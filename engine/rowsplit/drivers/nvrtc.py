"""Compiles a kernel for an NVIDIA architecture. It needs no device."""

import re

from cuda.bindings import nvrtc

from rowsplit.errors import DeviceError

REPORTS_USAGE = "--ptxas-options=-v"


def options_for(sm: int) -> list[str]:
    # Warpgroup multiplies exist only in Hopper's own variant of its architecture.
    return [f"--gpu-architecture=sm_{sm}{'a' if sm == 90 else ''}", "--fmad=false", "--std=c++17", "-w"]


def release() -> str:
    return "NVRTC {}.{}".format(*nvrtc.nvrtcVersion()[1:])


def version() -> str:
    """The part of the release that a cache's key holds: a binary loads under any driver of that major one."""
    return release().partition(".")[0]


def compile_source(source: str, options: list[str], name: str) -> tuple[bytes, str]:
    """The binary and the compiler's log."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise DeviceError(f"could not compile {name}: {text.strip()}")
        binary = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return binary, text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def usage(log: str, entry: str) -> str:
    """One entry's registers and spills, from a log made with `REPORTS_USAGE`."""
    pattern = rf"Function properties for {entry}\b.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    found = re.search(pattern, log, re.DOTALL)
    return f"{found[2]} registers, {found[1]} bytes spilled" if found else ""
