"""The interface between the client process, the proxy process and the commands.

settings        the messages between the client process and the proxy process
listeners       listening sockets on the loopback interface of the host or of the sandbox
environment     the variables that direct a command to the proxy
node_fetch.cjs  a preload script for versions of Node whose `fetch` ignores those variables
"""
