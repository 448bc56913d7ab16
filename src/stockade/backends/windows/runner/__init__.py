"""The runner process, which starts each command under a restricted token.

- `main` is the entry point and the request loop.
- `launcher` creates the token and starts processes under it.
- `probes` contains the operations that the self-tests attempt under that token.
- `protocol` defines the request types and error codes. The client imports this module too.
"""
