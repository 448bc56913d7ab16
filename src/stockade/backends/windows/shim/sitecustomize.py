# type: ignore
"""Patches `os.mkdir` and `socketpair` in each Python that starts inside a Windows sandbox.

It then imports the `sitecustomize` module that it shadows. It must run on any version of Python, and cannot
import Stockade.
"""

import os
import sys


def _patch_mkdir():
    """Make `os.mkdir` ignore `mode`, so that each new directory inherits the DACL of its parent.

    With mode 0o700, Python sets a DACL that denies access to both the sandbox and the user.
    """
    original_mkdir = os.mkdir

    # A function would become a bound method in a class that stores `os.mkdir`, as older pathlib versions do.
    class InheritingMkdir:
        def __call__(self, path, mode=0o777, **options):
            return original_mkdir(path, 0o777, **options)

    os.mkdir = InheritingMkdir()


def _patch_socketpair(allowed_ports):
    """Make `socketpair`, which asyncio needs and Windows emulates over loopback, use only `allowed_ports`."""
    import _socket

    def socketpair(family=_socket.AF_INET, kind=_socket.SOCK_STREAM, protocol=0):
        for port in reversed(allowed_ports):  # The proxies allocate their ports in ascending order.
            listener, client = _socket.socket(), _socket.socket()
            try:
                listener.bind(("127.0.0.1", port))
                listener.listen(1)
                client.connect(("127.0.0.1", port))
                server_fd, peer_address = listener._accept()
                server = _socket.socket(_socket.AF_INET, _socket.SOCK_STREAM, 0, server_fd)
                if peer_address == client.getsockname():
                    return server, client
                server.close()
            except OSError:
                pass
            finally:
                listener.close()
            client.close()
        raise OSError("no loopback port is free for a socket pair; use --allow-host localhost")

    _socket.socketpair = socketpair


def _import_shadowed_sitecustomize():
    shim_directory = os.path.normcase(os.path.dirname(os.path.abspath(__file__)))
    sys.path[:] = [path for path in sys.path if os.path.normcase(os.path.abspath(path)) != shim_directory]
    shim_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        sys.modules[__name__] = shim_module
        if error.name != __name__:
            raise


if os.name == "nt" and __name__ == "sitecustomize":
    _patch_mkdir()
    if "STOCKADE_LOOPBACK_PORTS" in os.environ:
        _patch_socketpair(range(*map(int, os.environ["STOCKADE_LOOPBACK_PORTS"].split())))
    _import_shadowed_sitecustomize()
