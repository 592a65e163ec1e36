"""The real command where a service or a container runs it: no home, odd mounts, and limits on its cgroup."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from rowsplit.drivers import host_resources
from rowsplit.drivers.host_resources import cpu_quota, memory_limit

RUN = ("--devices", "cpu0", "--raw", "-p", "a", "-n", "2")


@pytest.fixture
def confined(tmp_path):
    """Runs rowsplit in `tmp_path` after a line of shell, whose mounts no other process sees."""
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    if sys.platform != "linux" or subprocess.run([*unshare, "true"]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("namespaces are not allowed here")
    for name in ("home", "tmp", "cache"):
        (tmp_path / name).mkdir()

    def run(setup, *arguments, cache=True):
        environment = {k: v for k, v in os.environ.items() if "CACHE" not in k}
        environment |= {"HOME": f"{tmp_path}/home", "TMPDIR": f"{tmp_path}/tmp"}
        environment |= {"ROWSPLIT_CACHE": f"{tmp_path}/cache"} if cache else {}
        command = shlex.join([sys.executable, "-m", "rowsplit", *map(str, arguments)])
        return subprocess.run(
            [*unshare, "sh", "-ec", f"{setup}\nexec {command}"],
            env=environment,
            cwd=tmp_path,
            capture_output=True,
            errors="replace",
        )

    return run


def listed(done):
    report = json.loads(done.stdout)
    return [device for device in report["devices"] if device["kind"] == "cpu"], " ".join(report["problems"])


@pytest.mark.portability
@pytest.mark.parametrize(("option", "cache"), [("ro", True), ("noexec", False)])
def test_a_model_runs_with_a_home_that_is_of_no_use(confined, tiny_llama, option, cache):
    done = confined(f"mount -t tmpfs -o {option} none home", "run", tiny_llama, *RUN, cache=cache)
    assert done.returncode == 0, done.stderr


def test_a_full_cache_is_named_and_the_cpu_still_works(confined, tmp_path):
    cpus, notes = listed(
        confined("mount -t tmpfs -o ro none home; mount -t tmpfs -o size=4k none cache", "devices", "--json")
    )
    assert cpus and f"{tmp_path}/cache/kernels/pocl is on a disk that is full" in notes


def test_with_no_folder_for_kernels_each_is_named_with_its_fault(confined, tiny_llama):
    mounts = {"home": "ro", "tmp": "noexec", "cache": "size=4k"}
    setup = "; ".join(f"mount -t tmpfs -o {option} none {name}" for name, option in mounts.items())
    done = confined(setup, "run", tiny_llama, *RUN)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert all(words in done.stderr for words in ("is full", "noexec", "Read-only", "set ROWSPLIT_CACHE"))


def test_a_tiny_dev_shm_under_mpi_is_named(confined, tiny_llama):
    flags = ("--devices", "cpu0/2", "--split", "row", "--driver", "reference", "--transport", "mpi")
    done = confined("mount -t tmpfs -o size=64k none /dev/shm", "run", tiny_llama, *RUN[2:], *flags)
    assert done.returncode == 1 and "/dev/shm" in done.stderr and "--shm-size" in done.stderr


def test_the_cpu_has_the_cores_and_the_memory_of_its_cgroup(confined):
    # Plain files in place of the kernel's, at the top of either version's hierarchy.
    setup = """mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir memory cpu,cpuacct
        ln -s cpu,cpuacct cpu; echo 150000 100000 >cpu.max; echo 150000 >cpu/cpu.cfs_quota_us
        echo 100000 >cpu/cpu.cfs_period_us; echo 1073741824 | tee memory.max >memory/memory.limit_in_bytes"""
    (cpu,), _ = listed(confined(setup, "devices", "--driver", "reference", "--json"))
    assert (cpu["units"], cpu["memory_bytes"]) == (1, 1 << 30)


V2 = "30 25 0:26 {} /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = (
    "31 25 0:27 {0} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 25 0:28 {0} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory"
)
CGROUPS = {
    "v2, a service in a limited slice": (
        "0::/a/b",
        V2.format("/"),
        {"a/memory.max": 5000, "a/b/memory.max": "max", "a/cpu.max": "max 100", "a/b/cpu.max": "250 100"},
    ),
    "v2, a container that sees the host's path": (
        "0::/docker/1",
        V2.format("/docker/1"),
        {"memory.max": 9000, "memory.high": 5000, "cpu.max": "250 100"},
    ),
    "v1, a job's step": (
        "4:memory:/job/step\n2:cpu,cpuacct:/job/step\n0::/",
        V1.format("/"),
        {
            "memory/job/memory.limit_in_bytes": 5000,
            "memory/job/step/memory.limit_in_bytes": 2**63 - 4096,
            "memory/other/memory.limit_in_bytes": 1,
            **{f"cpu,cpuacct/{level}/cpu.cfs_period_us": 100 for level in ("job", "job/step")},
            "cpu,cpuacct/job/cpu.cfs_quota_us": 250,
            "cpu,cpuacct/job/step/cpu.cfs_quota_us": -1,
        },
    ),
}


@pytest.mark.parametrize(("own", "mounts", "limits"), CGROUPS.values(), ids=CGROUPS)
def test_a_limit_counts_at_every_level(tmp_path, own, mounts, limits):
    texts = {"proc/self/cgroup": own, "proc/self/mountinfo": mounts}
    for name, text in (texts | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (memory_limit(tmp_path), cpu_quota(tmp_path)) == (5000, 2.5)


@pytest.mark.parametrize(
    ("threads_per_core", "quota", "spare"), [(1, None, False), (2, None, True), (2, 2.5, False), (2, 6, True)]
)
def test_only_threads_that_a_quota_allows_are_spare(monkeypatch, threads_per_core, quota, spare):
    monkeypatch.setattr(host_resources, "_allowed_cpus", lambda: list(range(4 * threads_per_core)))
    monkeypatch.setattr(host_resources, "_read", lambda path: str(int(re.search(r"\d+", path)[0]) % 4))
    monkeypatch.setattr(host_resources, "cpu_quota", lambda: quota)
    assert host_resources.has_spare_threads() == spare
