"""The client's detection of denials: the operations of a command that failed because of the policy.

model            `Denial` and `Grant`
detection        a command's output and traced system calls -> denials
error_parser     extracts failed operations from the error messages of programs
file_checks      confirms that the policy denied an operation on a path
network_checks   confirms that the policy denied a connection or a listener
path_access      describes the access to one path, for `stockade explain`
sensitive_paths  the paths that no grant may name, and the warnings of write grants
address_scope    classifies IP addresses as public, private, loopback or special
"""
