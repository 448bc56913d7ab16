"""The three kinds of sandbox account, and the proxy ports to which an offline account can connect."""

# Each value is the name prefix of the accounts of that kind. The kind determines the network access.
OFFLINE = "StockadeOffline"  # Can connect only to PROXY_PORTS.
LOOPBACK = "StockadeLoopback"  # Can connect to, and listen on, every loopback port.
ONLINE = "StockadeOnline"  # Has no network filter.

# These ports are unassigned. They are below the dynamic range, where Hyper-V reserves different ports at
# each boot.
PROXY_PORTS = range(46400, 46464)
