"""The library's sandbox classes, and the lifecycle that they share with the CLI. They run in the client.

sandbox, async_sandbox    `Sandbox` and `AsyncSandbox`
process, async_process    `Process` and `AsyncProcess`
result                    `Result`, and bounded capture of output
spawn_options             validation of the `subprocess` keywords, which yields a `Command`
run_call                  the steps of one `run` call, including an approved rerun
async_threads             blocking calls from asyncio
lifecycle                 building, rebuilding and closing a sandbox, and starting commands in it
environment_builder       the environment of each command
backend_selection         the backend for this operating system
"""
