"""The macOS backend. Each command runs under its own instance of a Seatbelt profile.

In the client: `backend` is the entry point, and `instance` starts and stops the runner.

In the runner, which is not confined: `runner` is the request loop, `launcher_client` starts launchers under
`sandbox-exec`, `process_tags` identifies a command's processes, and `temp_directories` owns private storage.

In a launcher, which is confined: `launcher` executes one command, and `self_test` verifies the enforcement.

`profile` and `profile_services` are pure functions that generate the profile. `seatbelt` has the bindings.
"""
