"""The network gaps that no Windows setting closes for one account. Setup can record a waiver for them."""

from stockade.common.errors import Gap

_FIX = "no fix is known; `stockade setup --waive network` waives Windows' network gaps permanently"

PERMANENT_NETWORK_GAPS = (
    # WFP's RPC filters do not apply to local calls, the DNS Client service has no configurable ACL, and
    # stopping the service affects every user.
    Gap(
        "network.dns",
        "Windows resolves names in a service that all users share, so a command can send data out in "
        "DNS queries",
        _FIX,
    ),
    # A WFP filter applies to a process only if the filter's ACL grants access to the process's token. A
    # command can make every SID in its token deny-only. No allow ACE matches that token, so no filter
    # applies. A filter that blocks all such tokens would also block the host's own restricted programs.
    Gap(
        "network.token",
        "the network filters identify a command by its account, so a program that disables the account's SID "
        "in its own token could connect to any address",
        _FIX,
    ),
)
