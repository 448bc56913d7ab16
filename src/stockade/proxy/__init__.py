"""A filtering HTTP and SOCKS5 proxy: the only route to the network for a sandbox with `allow_hosts`.

The modules at this level run in the client process, which opened the sandbox:

    controller          opens the listeners, sets the commands' proxy variables and returns their denials
    process_supervisor  starts the proxy process when a connection arrives, and restarts it
    denial_log          assigns each denial to a command

`server` runs in the proxy process, outside the sandbox. Both sides import `common`, and never each other.
"""
