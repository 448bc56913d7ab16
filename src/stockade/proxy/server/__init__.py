"""The proxy process. In this package, "client" means the program that has connected to the proxy.

main            the entry point, and the pipes to the controller in the process that opened the sandbox
acceptor        accepts connections, and relays those of forwarded and published ports unchanged
dispatch        distinguishes SOCKS5 from HTTP on the proxy's own port
client_context  authenticates a client and reports its denials
http_forward    forwards cleartext HTTP, which `http_request` parses
tunnel          serves CONNECT and SOCKS5 tunnels; `socks` and `tls` parse the handshakes
access_control  allows or denies a host, its addresses, and the host names inside a request
outbound        connects to an allowed host through `resolver` and, if there is one, an `upstream` proxy
stream          opens, reads, writes and relays TCP connections
errors          the exceptions that become error responses
"""
