"""The code that the Linux and macOS backends share.

In the client: `runner_client` sends requests to the runner, `child_process` represents one running command,
`stdio` selects the command's file descriptors, and `relay` and `terminal` copy its input and output.

In the runner: `runner` is the request loop, and `spawn` starts and kills processes.

In any process: `channel` carries messages, `helper_process` starts Stockade's own processes,
`directory_locks` manages temporary directories, and `remove_tree` deletes them.
"""
