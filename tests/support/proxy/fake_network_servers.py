"""The two machines of fake_network.py. Each is a network namespace that serves one site under every name.

`fake_network_servers.py local DIRECTORY` is the user's machine, and also the DNS server. It starts the remote
machine, and connects to it with a veth pair. Both run until their stdin reaches EOF.
"""

import contextlib
import functools
import http.server
import select
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
from pathlib import Path

REMOTE_ADDRESS = "11.0.0.2"  # A public address. All other addresses belong to the local machine.
LOCAL_ADDRESS, SECONDARY_LOCAL_ADDRESS, PRIVATE_ADDRESS = "11.0.0.1", "11.0.0.3", "10.0.0.1"
# "unknown" has no address. "rebind" resolves to REMOTE_ADDRESS once, and then to 127.0.0.1.
# Any other name resolves to REMOTE_ADDRESS.
ADDRESS_BY_FIRST_LABEL = {
    "local": LOCAL_ADDRESS,
    "secondary": SECONDARY_LOCAL_ADDRESS,
    "private": PRIVATE_ADDRESS,
    "loopback": "127.0.0.1",
}
DATABASE_PORT = 5432


def serve_dns(sock, log_file):
    has_rebound = False
    while True:
        query, client_address = sock.recvfrom(512)
        labels, offset = [], 12  # The question follows a 12-byte header.
        while label_length := query[offset]:
            labels.append(query[offset + 1 : offset + 1 + label_length].decode())
            offset += 1 + label_length
        print("dns", ".".join(labels), file=log_file)
        question, record = query[12 : offset + 5], b""
        if question[-4:-2] == b"\0\1" and labels[0] != "unknown":  # The query type is A.
            address = ADDRESS_BY_FIRST_LABEL.get(labels[0], REMOTE_ADDRESS)
            if labels[0] == "rebind":
                address, has_rebound = "127.0.0.1" if has_rebound else REMOTE_ADDRESS, True
            record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(address)
        header = query[:2] + b"\x81\x80\0\1\0" + bytes([bool(record)]) + bytes(4)
        sock.sendto(header + question + record, client_address)


class SiteHandler(http.server.SimpleHTTPRequestHandler):
    """Serves static files, and git's smart HTTP protocol under /repo.git."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.path.startswith("/repo.git/"):
            self.send_git_response(
                "advertisement", b"001e# service=git-upload-pack\n0000", "--advertise-refs"
            )
        else:
            super().do_GET()

    def do_POST(self):
        self.send_git_response("result", b"")

    def do_CONNECT(self):
        """Act as an upstream proxy that connects every tunnel to the remote machine."""
        self.send_response(200)
        self.end_headers()
        with socket.create_connection((REMOTE_ADDRESS, int(self.path.rpartition(":")[2]))) as server_socket:
            peers = {self.connection: server_socket, server_socket: self.connection}
            while data := (source := select.select(peers, [], [])[0][0]).recv(1 << 16):
                peers[source].sendall(data)
        self.close_connection = True

    def send_git_response(self, content_type_suffix, body_prefix, *git_options):
        argv = ["git", "upload-pack", "--stateless-rpc", *git_options, Path(self.directory, "repo")]
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = body_prefix + subprocess.run(argv, input=request_body, stdout=subprocess.PIPE).stdout
        self.send_response(200)
        self.send_header("Content-Type", f"application/x-git-upload-pack-{content_type_suffix}")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body))

    def log_message(self, *_):
        server_address = self.connection.getsockname()[0]
        print("web", server_address, self.headers["Host"], self.path, file=self.server.log_file)


class WebServer(http.server.ThreadingHTTPServer):
    def __init__(self, port, directory, log_file, tls_context=None):
        super().__init__(("0.0.0.0", port), functools.partial(SiteHandler, directory=directory / "site"))
        self.log_file, self.tls_context = log_file, tls_context

    def server_bind(self):
        socketserver.TCPServer.server_bind(self)  # HTTPServer.server_bind would also call getfqdn().

    def finish_request(self, sock, address):
        with contextlib.suppress(OSError):
            sock = self.tls_context.wrap_socket(sock, server_side=True) if self.tls_context else sock
            super().finish_request(sock, address)


def configure_interfaces(*ip_commands, argv_prefix=()):
    batch = "\n".join(["link set lo up", *ip_commands, ""])
    subprocess.run([*argv_prefix, "ip", "-batch", "-"], input=batch, text=True, check=True)


def run_web_servers(directory, log_file):
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(directory / "site.pem", directory / "site.key")
    for port, context in ((80, None), (DATABASE_PORT, None), (443, tls_context)):
        threading.Thread(
            target=WebServer(port, directory, log_file, context).serve_forever, daemon=True
        ).start()
    print("ready", flush=True)
    sys.stdin.read()


def run_local_machine(directory, log_file):
    etc_files = {
        "resolv.conf": "nameserver 127.0.0.1",
        "nsswitch.conf": "hosts: files dns",
        "hosts": "127.0.0.1 localhost",
    }
    for name, text in etc_files.items():
        (directory / name).write_text(text + "\n")
        if Path("/etc", name).exists():
            subprocess.run(["mount", "--bind", directory / name, f"/etc/{name}"], check=True)
    argv = ["unshare", "--net", sys.executable, __file__, "remote", directory]
    with (
        subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as remote_process,
        socket.socket(type=socket.SOCK_DGRAM) as dns_socket,
    ):
        assert remote_process.stdout.readline() == b"ready\n"
        configure_interfaces(
            f"link add name veth0 type veth peer name veth1 netns {remote_process.pid}",
            "link set veth0 up",
            f"address add {LOCAL_ADDRESS}/24 dev veth0",
            f"address add {SECONDARY_LOCAL_ADDRESS}/24 dev veth0",
            f"address add {PRIVATE_ADDRESS}/32 dev lo",
        )
        configure_interfaces(
            "link set veth1 up",
            f"address add {REMOTE_ADDRESS}/24 dev veth1",
            argv_prefix=["nsenter", f"--target={remote_process.pid}", "--net"],
        )
        dns_socket.bind(("127.0.0.1", 53))
        threading.Thread(target=serve_dns, args=(dns_socket, log_file), daemon=True).start()
        run_web_servers(directory, log_file)


if __name__ == "__main__":
    run_machine = {"local": run_local_machine, "remote": run_web_servers}[sys.argv[1]]
    with open(Path(sys.argv[2], "log"), "a", buffering=1) as log_file:
        run_machine(Path(sys.argv[2]), log_file)
