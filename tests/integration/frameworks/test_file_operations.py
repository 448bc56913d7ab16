"""The file operations that the adapters share."""

import pytest
from support.marks import requires_posix
from support.probes import write_file

from stockade.integrations import file_client, file_program

pytestmark = requires_posix


def test_file_operation_timeout_raises_timeout_error(environment, monkeypatch):
    monkeypatch.setattr(file_client, "DEFAULT_TIMEOUT_SECONDS", 1e-6)
    with pytest.raises(TimeoutError, match="did not finish"):
        file_client.run_file_operation(environment.open_sandbox(), file_program.check_path_exists, ".")


def test_remove_path_rejects_any_alias_of_workspace(environment):
    existing_file = write_file(environment.workspace / "existing")
    (environment.workspace / "link").symlink_to(environment.workspace)
    sandbox = environment.open_sandbox()
    for path in (".", "..", "link/", f"../{environment.workspace.name}"):
        with pytest.raises(OSError, match="cannot be removed"):
            file_client.run_file_operation(sandbox, file_program.remove_path, path)
    file_client.run_file_operation(sandbox, file_program.remove_path, "link")
    assert existing_file.exists() and not (environment.workspace / "link").is_symlink()
