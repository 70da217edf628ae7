"""Processes on loopback or across a shaped link. Everything here runs under tests/sandbox."""

import contextlib
import os
import pathlib
import socket
import subprocess
import sys
import tempfile

ADDRESSES = ("10.77.0.1", "10.77.0.2")
DEVICE = "link0"
SANDBOXED = bool(os.environ.get("JAXDIST_SANDBOX"))


def require_sandbox():
    if not SANDBOXED:
        sys.exit("Run this through tests/sandbox, which keeps it away from the real network.")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def join_jax(address, rank, processes=2):
    import jax

    require_sandbox()
    jax.distributed.initialize(
        address,
        processes,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )


@contextlib.contextmanager
def local_ray(cpus):
    require_sandbox()
    import ray

    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        private = {"address": "local", "_node_ip_address": "127.0.0.1", "include_dashboard": False}
        ray.init(
            **private,
            num_cpus=cpus,
            num_gpus=0,
            resources={"TPU": 0},
            _temp_dir=folder,
            log_to_driver=False,
        )
        try:
            yield ray
        finally:
            ray.shutdown()


@contextlib.contextmanager
def link(rate=None):
    """Two hosts on a cable of `rate`, such as "100mbit". Yields a command prefix for each."""
    require_sandbox()
    names = [f"jaxdist{os.getpid()}-{rank}" for rank in range(2)]

    def run(command):
        subprocess.run(command.split(), check=True)

    with contextlib.ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip -n {names[0]} link add {DEVICE} type veth peer name {DEVICE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            run(f"ip -n {name} address add {address}/24 dev {DEVICE}")
            run(f"ip -n {name} link set {DEVICE} up")
            run(f"ip -n {name} link set lo up")
            if rate:
                run(
                    f"tc -n {name} qdisc add dev {DEVICE} root "
                    f"tbf rate {rate} burst 32kb latency 100ms"
                )
        # Gloo binds whatever the hostname resolves to.
        yield [
            [
                "ip",
                "netns",
                "exec",
                name,
                "unshare",
                "--uts",
                "sh",
                "-c",
                f'hostname {address} && exec "$@"',
                "sh",
            ]
            for name, address in zip(names, ADDRESSES, strict=True)
        ]


def bytes_received():
    """The cable's counter, read from inside one of its hosts."""
    return int(pathlib.Path(f"/sys/class/net/{DEVICE}/statistics/rx_bytes").read_text())


@contextlib.contextmanager
def started(commands, **options):
    """Yields a process for each command, and ends those that still run afterwards."""
    options = {"stdout": subprocess.PIPE, "text": True, **options}
    processes = [subprocess.Popen(list(map(str, command)), **options) for command in commands]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def outputs(commands, timeout=900, **options):
    """Runs the commands side by side, and returns the last line that each printed."""
    with started(commands, **options) as processes:
        printed = []
        for process in processes:
            lines = process.communicate(timeout=timeout)[0].splitlines()
            if process.returncode:
                raise RuntimeError(f"{process.args} ended with {process.returncode}: {lines}")
            printed.append(lines[-1] if lines else "")
        return printed
