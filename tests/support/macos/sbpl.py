"""An evaluator for the subset of the Sandbox Profile Language that Stockade generates. It rejects all else.

It follows Seatbelt's reported precedence: the last matching rule for the operation, then the last one for the
operation's wildcard family, then the default, which allows a few operations. Paths are case-insensitive.
"""

import re

_TOKEN_PATTERN = re.compile(r'\s+|;[^\n]*|(#?"[^"]*"|[()]|[^\s()";]+)')
_OPERATIONS_ALLOWED_BY_DEFAULT = ("process-info", "nvram", "file-link", "file-clone", "system-fcntl")
_KNOWN_OPERATIONS = """
    default file-read* file-read-metadata file-write* file-write-data file-write-create file-write-unlink
    file-link file-clone file-ioctl process-exec process-fork process-info* signal nvram* system-fcntl
    system-socket sysctl-read sysctl-write iokit-open user-preference-read mach-lookup
    ipc-posix-sem-create ipc-posix-sem-open ipc-posix-sem-wait ipc-posix-sem-post ipc-posix-sem-unlink
    ipc-posix-shm* pseudo-tty network-bind network-inbound network-outbound mach-priv* mach-task-read
    mach-task-inspect
"""
_EQUALITY_FILTERS = """
    global-name sysctl-name target vnode-type extension fcntl-command socket-domain socket-protocol
    control-name iokit-registry-entry-class preference-domain
"""


class ProfileEvaluator:
    """Decides operations under a `SeatbeltProfile`."""

    def __init__(self, profile):
        self._parameters = profile.parameters | {"SANDBOX": "sandbox", "COMMAND": "command"}
        version, *forms = _parse_forms(profile.text)
        assert version == ["version", "1"]
        assert forms[0] == ["deny", "default"]
        self._rules_by_operation = {}  # Each list has the last rule first.
        for action, *operands in forms[1:]:
            assert action in ("allow", "deny")
            predicates = [self._compile_filter(operand) for operand in operands if isinstance(operand, list)]
            for operation in (operand for operand in operands if isinstance(operand, str)):
                assert operation in _KNOWN_OPERATIONS.split()
                self._rules_by_operation.setdefault(operation, []).insert(0, (action == "allow", predicates))

    def is_allowed(self, operation, path=None, **attributes):
        """Decide `operation` on `path`. `attributes` are named after filters, such as `vnode_type`."""
        attributes = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        attributes["path"] = (path or "").lower()
        wildcards = [
            name
            for name in self._rules_by_operation
            if name.endswith("*") and operation.startswith(name[:-1])
        ]
        for name in (operation, *wildcards):
            for is_allow_rule, predicates in self._rules_by_operation.get(name, ()):
                if not predicates or any(predicate(attributes) for predicate in predicates):
                    return is_allow_rule
        return operation.startswith(_OPERATIONS_ALLOWED_BY_DEFAULT)

    def _resolve_operand(self, operand):
        """Return the value of a `(param "NAME")` form or of a literal."""
        if isinstance(operand, list):
            return self._parameters[operand[1].strip('"')]
        return operand.lstrip("#").strip('"')

    def _compile_filter(self, form):
        """Return a predicate on the attributes of an operation."""
        filter_type, *operands = form
        if filter_type == "require-all":
            predicates = [self._compile_filter(operand) for operand in operands]
            return lambda attributes: all(predicate(attributes) for predicate in predicates)
        if filter_type == "require-not":
            (predicate,) = map(self._compile_filter, operands)
            return lambda attributes: not predicate(attributes)
        if filter_type in ("local", "remote") and operands[0] == "unix-socket":
            return self._compile_filter(operands[1])
        values = [self._resolve_operand(operand) for operand in operands]
        if filter_type in ("local", "remote"):
            return lambda attributes: (
                filter_type in attributes and _is_address_match(*values, *attributes[filter_type].split())
            )
        if filter_type in _EQUALITY_FILTERS.split():
            return lambda attributes: attributes.get(filter_type) in values
        (value,) = values
        if filter_type in ("literal", "subpath"):
            assert value.startswith("/")
            assert value == "/" or not value.endswith("/")
            exact_path, descendant_prefix = value.lower(), value.lower().rstrip("/") + "/"
            return lambda attributes: (
                attributes["path"] == exact_path
                or (filter_type == "subpath" and attributes["path"].startswith(descendant_prefix))
            )
        if filter_type in ("sysctl-name-prefix", "xpc-service-name-prefix"):
            name = filter_type.removesuffix("-prefix")
            return lambda attributes: name in attributes and attributes[name].startswith(value)
        name = {"regex": "path", "ipc-posix-name-regex": "ipc-posix-name"}[filter_type]
        return lambda attributes: bool(re.search(value, attributes.get(name, "")))


def _is_address_match(protocol_pattern, address_pattern, protocol, host, port):
    host_pattern, port_pattern = address_pattern.split(":")
    assert host_pattern in ("*", "localhost")  # Seatbelt supports no other host.
    return (
        (protocol_pattern == "ip" or protocol.startswith(protocol_pattern))
        and (host_pattern == "*" or host in ("127.0.0.1", "::1"))
        and port_pattern in ("*", port)
    )


def _parse_forms(text):
    """Parse the S-expressions of `text` into nested lists of tokens."""
    assert not _TOKEN_PATTERN.sub("", text)
    stack = [[]]
    for token in filter(None, _TOKEN_PATTERN.findall(text)):
        if token == "(":
            stack.append([])
        elif token == ")":
            form = stack.pop()
            stack[-1].append(form)
        else:
            stack[-1].append(token)
    (forms,) = stack
    return forms
