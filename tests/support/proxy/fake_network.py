"""Package registries, a git host and DNS for real client programs, in isolated network namespaces."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

from support.marks import find_tool

_CERTIFICATE_NAMES = (
    "pypi.org files.pythonhosted.org registry.npmjs.org github.com *.site.test xn--bcher-kva.test"
)
_CA_BUNDLE_VARIABLES = "SSL_CERT_FILE CURL_CA_BUNDLE PIP_CERT GIT_SSL_CAINFO NODE_EXTRA_CA_CERTS"
_SEARCH_PATH = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path(), "/usr/sbin", "/sbin"])


class FakeNetwork:
    def __init__(self, directory, nsenter_argv):
        self.log_path = directory / "log"  # One line for each DNS query and each HTTP request.
        self.nsenter_argv = nsenter_argv  # An argv prefix that runs a program on the network's local machine.
        self.environ = {
            "PATH": _SEARCH_PATH,
            "LANG": "C.UTF-8",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "UV_NO_CONFIG": "1",
            "npm_config_globalconfig": os.devnull,
            "npm_config_audit": "false",
            "npm_config_fetch_retries": "0",
            "npm_config_update_notifier": "false",
            **dict.fromkeys(_CA_BUNDLE_VARIABLES.split(), str(directory / "ca.pem")),
        }


@contextlib.contextmanager
def start_fake_network(directory):
    """Create the served files in `directory`, start the servers, and yield a `FakeNetwork`."""
    for tool_name in ("unshare", "nsenter", "openssl", "git", "curl"):
        find_tool(tool_name)
    (document_root := directory / "site").mkdir()
    (document_root / "hello").write_text("hello")
    for package_name in ("tiny", "requests"):
        _create_wheel(document_root, package_name)
    _create_npm_package(document_root)
    _create_certificates_and_repository(directory)
    is_root = os.geteuid() == 0
    unshare_argv = ["unshare", "--net", "--mount"] + ([] if is_root else ["--map-root-user"])
    script_path = Path(__file__).with_name("fake_network_servers.py")
    argv = [*unshare_argv, sys.executable, script_path, "local", directory]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, env={"PATH": _SEARCH_PATH}, **pipes) as process:
        assert process.stdout.readline() == b"ready\n"
        nsenter_argv = ["nsenter", f"--target={process.pid}", "--net", "--mount"]
        yield FakeNetwork(directory, nsenter_argv + ([] if is_root else ["--user", "--preserve-credentials"]))


def _create_wheel(document_root, name):
    wheel_name, dist_info = f"{name}-1.0-py3-none-any.whl", f"{name}-1.0.dist-info"
    (index_directory := document_root / "simple" / name).mkdir(parents=True)
    link = f'<a href="https://files.pythonhosted.org/{wheel_name}">{wheel_name}</a>'
    (index_directory / "index.html").write_text(link)
    with zipfile.ZipFile(document_root / wheel_name, "w") as archive:
        archive.writestr(f"{name}.py", "")
        archive.writestr(f"{dist_info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        archive.writestr(f"{dist_info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{dist_info}/RECORD", f"{name}.py,,\n")


def _create_npm_package(document_root):
    package = {"name": "tiny", "version": "1.0.0"}
    manifest = json.dumps(package).encode()
    with tarfile.open(document_root / "tiny.tgz", "w:gz") as archive:
        entry = tarfile.TarInfo("package/package.json")
        entry.size = len(manifest)
        archive.addfile(entry, io.BytesIO(manifest))
    version_metadata = package | {"dist": {"tarball": "https://registry.npmjs.org/tiny.tgz"}}
    metadata = {"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version_metadata}}
    (document_root / "tiny").write_text(json.dumps(metadata))


def _create_certificates_and_repository(directory):
    openssl_command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    alternative_names = ",".join(f"DNS:{name}" for name in _CERTIFICATE_NAMES.split())
    script = f"""
        {openssl_command} -subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
        {openssl_command} -subj /CN=site -keyout site.key -out site.pem -CA ca.pem -CAkey ca.key \
            -addext basicConstraints=CA:FALSE -addext 'subjectAltName={alternative_names}'
        git init site/repo && cd site/repo && cp ../hello . && git add hello
        git -c user.name=Test -c user.email=test@site.test commit -m hello
    """
    env = {"PATH": _SEARCH_PATH, "HOME": str(directory)}
    subprocess.run(["sh", "-ec", script], cwd=directory, env=env, check=True, capture_output=True)
