"""The kernel's interfaces, without any policy. Every process uses them.

`syscalls.py` wraps the system calls that `syscall_numbers.py` lists, and `procfs.py` reads /proc.
"""
