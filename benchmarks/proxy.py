"""Time the proxy on Linux, in each workspace and in comparison with srt's proxy, and print Markdown tables.

    npm install --prefix PEERS @anthropic-ai/sandbox-runtime
    python benchmarks/proxy.py [--peers PEERS] [--workspaces DIRECTORY...]

The same client runs inside each sandbox and on the host, against servers on loopback. The clients
alternate in short rounds, so that system load affects all equally.
"""

import argparse
import contextlib
import json
import os
import ssl
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import traffic
from speed import STOCKADE_PATH, build_process_action, measure_medians_ms, print_table
from traffic import MEGABYTE, OriginServer

# The values are the `use_tls` and `keep_alive` arguments of `TrafficClient.measure_latency`.
LATENCY_CASES = {
    "HTTP, new connection": (False, False),
    "HTTP, kept alive": (False, True),
    "HTTPS, new connection": (True, False),
    "HTTPS, kept alive": (True, True),
}
# The values are the `use_tunnel` argument of `TrafficClient.measure_throughput`.
THROUGHPUT_CASES = {"HTTP": False, "tunnel": True}


class ClientProcess:
    """A running traffic.py. `proxy_marker` is a substring of the command line of its proxy process."""

    def __init__(self, argv, proxy_marker, **popen_options):
        self._proxy_marker = proxy_marker
        self.process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **popen_options
        )

    def call_method(self, method_name, *args):
        """Call a method of the process's `TrafficClient`, and return its result."""
        print(json.dumps([method_name, *args]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def read_peak_proxy_megabytes(self):
        """Return the peak resident memory of the proxy process. srt's socat relays are not counted."""
        pids = [str(self.process.pid)]
        for proc_directory in (Path("/proc", pid) for pid in pids):
            if self._proxy_marker in (proc_directory / "cmdline").read_text():
                return int((proc_directory / "status").read_text().partition("VmHWM:")[2].split()[0]) / 1000
            pids += " ".join(path.read_text() for path in proc_directory.glob("task/*/children")).split()
        raise LookupError(f"no descendant of PID {pids[0]} has {self._proxy_marker!r} in its command line")


class BenchmarkEnvironment:
    """Starts an HTTP server, an HTTPS server, and client processes that connect to them."""

    def __init__(self, exit_stack):
        self._exit_stack = exit_stack
        self.directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        subprocess.run(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=benchmark "
            "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem",
            shell=True,
            cwd=self.directory,
            check=True,
            capture_output=True,
        )
        tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls_context.load_cert_chain(self.directory / "cert.pem", self.directory / "key.pem")
        self.ports = [str(OriginServer().port), str(OriginServer(tls_context).port)]
        allow_flags = [f"--allow-host=127.0.0.1:{port}" for port in self.ports]
        self.stockade_argv = [STOCKADE_PATH, "run", *allow_flags, "--"]

    def start_client(self, argv_prefix, workspace, proxy_marker=""):
        argv = [sys.executable, traffic.__file__, *self.ports, (self.directory / "cert.pem").read_text()]
        client = ClientProcess([*argv_prefix, *argv], proxy_marker, cwd=workspace)
        self._exit_stack.enter_context(client.process)
        return client


def run_interleaved(clients, round_count, method_name, *args):
    """Call a method of each client in every round. Return each client's `round_count` results."""
    results = [[client.call_method(method_name, *args) for client in clients] for _ in range(round_count)]
    return list(zip(*results, strict=True))


def measure_latencies_ms(clients, round_count, case_args):
    """Return each client's median latency."""
    run_interleaved(clients, 5, "measure_latency", *case_args)  # A warm-up for Node's JIT compiler.
    results = run_interleaved(clients, round_count, "measure_latency", *case_args)
    return [
        1000 * statistics.median(sample for samples in rounds for sample in samples) for rounds in results
    ]


def compare_with_srt(environment, srt_path, round_count):
    """Yield the rows of the comparison table."""
    srt_settings = {
        "network": {"allowedDomains": ["127.0.0.1"], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": ["."], "denyWrite": []},
    }
    workspace = environment.directory
    (workspace / "srt.json").write_text(json.dumps(srt_settings))
    clients = [
        environment.start_client([], workspace),
        environment.start_client(environment.stockade_argv, workspace, "stockade.proxy.server.main"),
        environment.start_client([srt_path, "-s", "srt.json", "--"], workspace, "srt"),
    ]

    def build_memory_row(label):
        return label, "", *(f"{client.read_peak_proxy_megabytes():.0f} MB" for client in clients[1:]), ""

    for name, case_args in LATENCY_CASES.items():
        direct_ms, stockade_ms, srt_ms = measure_latencies_ms(clients, round_count, case_args)
        overheads_ms = stockade_ms - direct_ms, srt_ms - direct_ms
        ratio = overheads_ms[0] / overheads_ms[1]
        yield name, f"{direct_ms:.3f} ms", *(f"{value:+.3f} ms" for value in overheads_ms), f"{ratio:.2f}"
    for use_tunnel in THROUGHPUT_CASES.values():
        run_interleaved(clients, 1, "measure_throughput", use_tunnel, 10 * MEGABYTE)
    yield build_memory_row("Peak memory after 10 MB")
    for name, use_tunnel in THROUGHPUT_CASES.items():
        results = run_interleaved(clients, 3, "measure_throughput", use_tunnel, 1000 * MEGABYTE)
        rates = [statistics.median(rounds) for rounds in results]
        yield f"1 GB, {name}", *(f"{rate:.0f} MB/s" for rate in rates), f"{rates[1] / rates[2]:.2f}"
    yield build_memory_row("Peak memory after 6 GB")
    results = [rounds[0] for rounds in run_interleaved(clients, 1, "measure_concurrent_tunnels", 500)]
    yield "500 tunnels at once", *(f"{count} in {seconds:.2f} s" for count, seconds in results), ""


def measure_workspace(environment, workspace, round_count):
    """Return one column: the proxy's cost for a one-shot command, and a running proxy's cost per request."""
    curl_argv = ["curl", "--silent", "--fail", f"http://127.0.0.1:{environment.ports[0]}/100"]
    argv_by_name = {
        "`stockade run -- true`": [STOCKADE_PATH, "run", "--", "true"],
        "the same with `--allow-host`": [*environment.stockade_argv, "true"],
        "`stockade run --network -- curl`": [STOCKADE_PATH, "run", "--network", "--", *curl_argv],
        "the same through a forwarded port": [*environment.stockade_argv, *curl_argv],
        "the same through the proxy": [*environment.stockade_argv, *curl_argv, "--noproxy", ""],
    }
    actions = {name: build_process_action(workspace, *argv) for name, argv in argv_by_name.items()}
    column = measure_medians_ms(actions, round_count, burst_delay_seconds=0.05)
    clients = [environment.start_client(prefix, workspace) for prefix in ([], environment.stockade_argv)]
    for name, case_args in LATENCY_CASES.items():
        direct_ms, proxied_ms = measure_latencies_ms(clients, round_count, case_args)
        column[f"added by a running proxy: {name}"] = proxied_ms - direct_ms
    return column


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", type=Path, help="the directory in which npm installed srt")
    parser.add_argument("--workspaces", type=Path, nargs="+", help="time Stockade's proxy in each of these")
    parser.add_argument("--rounds", type=int, default=20, help="rounds of up to 60 requests for each latency")
    options = parser.parse_args()
    if not (options.peers or options.workspaces):
        parser.error("specify --peers, --workspaces or both")
    srt_path = options.peers and options.peers.resolve() / "node_modules/.bin/srt"
    if srt_path and not srt_path.exists():
        parser.error(
            f"{srt_path} does not exist; "
            f"run: npm install --prefix {options.peers} @anthropic-ai/sandbox-runtime"
        )
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    with contextlib.ExitStack() as exit_stack:
        environment = BenchmarkEnvironment(exit_stack)
        if options.workspaces:
            columns = {
                path.name: measure_workspace(environment, path, options.rounds) for path in options.workspaces
            }
            print_table("The proxy, ms", columns)
        if srt_path:
            print("| Median | No proxy | Stockade | srt | Stockade / srt |\n|---|---|---|---|---|")
            for row in compare_with_srt(environment, srt_path, options.rounds):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
