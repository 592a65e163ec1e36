"""Makes two hosts out of namespaces, joined by one link and nothing else, and runs on_host_a.py on one."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

ADDRESSES = {"a": "10.77.0.1", "b": "10.77.0.2"}
NAMESPACES = ("--net", "--mount", "--uts")
AS_ROOT = ("unshare", "--user", "--map-root-user")
PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"


def entering(pid):
    return [
        "nsenter",
        f"--target={pid}",
        "--user",
        "--preserve-credentials",
        *NAMESPACES,
        f"--wd={Path.cwd()}",
    ]


def run(pid, script):
    subprocess.run([*entering(pid), "sh", "-ec", script], check=True, env={"PATH": PATH})


def start_host(stack, *command):
    """The namespaces last until this process's input closes."""
    command = [*command, *NAMESPACES, "sh", "-c", "echo; exec cat"]
    holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    if not holder.stdout.readline():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("namespaces are not allowed here")
    return holder.pid


def test_two_hosts_over_tcp(tmp_path):
    if not all(shutil.which(tool, path=PATH) for tool in ("unshare", "nsenter", "ip")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("it needs unshare, nsenter and ip")
    with ExitStack() as stack:
        pids = {"a": start_host(stack, *AS_ROOT)}
        pids["b"] = start_host(stack, *entering(pids["a"]), "unshare")
        names = {"localhost": "127.0.0.1", **ADDRESSES}
        (tmp_path / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
        (tmp_path / "models").mkdir()
        run(pids["a"], f"ip link add wire type veth peer name wire netns {pids['b']}")
        for name, pid in pids.items():
            (tmp_path / name).mkdir()
            run(
                pid,
                f"echo {name} > /proc/sys/kernel/hostname || hostname {name}; "
                f"ip address add {ADDRESSES[name]}/24 dev wire; ip link set wire up; ip link set lo up; "
                f"mount --bind {tmp_path}/hosts /etc/hosts; mount --bind {tmp_path}/{name} {tmp_path}/models",
            )
        remote_shell = tmp_path / "rsh"
        remote_shell.write_text(
            '#!/bin/sh\n[ "$1" = b ] || { echo "no route to $1" >&2; exit 1; }\nshift\n'
            f'exec nsenter --target={pids["b"]} {" ".join(NAMESPACES)} sh -c "$*"\n'
        )
        remote_shell.chmod(0o755)
        inner = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        inner += [f"--basetemp={tmp_path}/inner", Path(__file__).with_name("on_host_a.py")]
        done = subprocess.run([*entering(pids["a"]), *inner], env=os.environ | {"TWO_HOSTS": str(tmp_path)})
    assert done.returncode == 0
