"""The messages between the processes of a sandbox.

`monitor_protocol.py` connects the client to the monitor, and `overlay_refresh.py` the runner to the monitor.
"""
