"""Run commands on a real checkout, inside a boundary that the operating system enforces."""

# Exports are loaded lazily. Each import adds to the start-up time of every CLI command, and under
# `python -m` the workspace is on sys.path until __main__ removes it.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from subprocess import DEVNULL, PIPE, STDOUT

    from stockade.common.errors import CannotEnforce, PolicyError, SetupRequired, StockadeError
    from stockade.denials.model import Denial, Grant
    from stockade.policy.model import Policy
    from stockade.sandbox.async_process import AsyncProcess
    from stockade.sandbox.async_sandbox import AsyncSandbox
    from stockade.sandbox.process import Process
    from stockade.sandbox.result import Result
    from stockade.sandbox.sandbox import Sandbox

__version__ = "0.1.0"
__all__ = [
    "DEVNULL",
    "PIPE",
    "STDOUT",
    "AsyncProcess",
    "AsyncSandbox",
    "CannotEnforce",
    "Denial",
    "Grant",
    "Policy",
    "PolicyError",
    "Process",
    "Result",
    "Sandbox",
    "SetupRequired",
    "StockadeError",
]

_NAMES_BY_MODULE = {
    "subprocess": ("DEVNULL", "PIPE", "STDOUT"),
    "stockade.denials.model": ("Denial", "Grant"),
    "stockade.common.errors": ("CannotEnforce", "PolicyError", "SetupRequired", "StockadeError"),
    "stockade.policy.model": ("Policy",),
    "stockade.sandbox.async_sandbox": ("AsyncSandbox",),
    "stockade.sandbox.async_process": ("AsyncProcess",),
    "stockade.sandbox.process": ("Process",),
    "stockade.sandbox.result": ("Result",),
    "stockade.sandbox.sandbox": ("Sandbox",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return globals().setdefault(name, getattr(__import__(module, fromlist=names), name))
        raise AttributeError(f"module 'stockade' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
