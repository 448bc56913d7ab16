import sys

if sys.platform == "win32":
    from support.windows.fake_machine import windows  # noqa: F401
    from support.windows.fake_profile import profile  # noqa: F401
