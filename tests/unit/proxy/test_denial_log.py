"""The size limits of the denial log."""

from stockade.denials.model import Denial
from stockade.proxy.denial_log import MAX_DENIALS_PER_COMMAND, MAX_REGISTERED_COMMANDS, DenialLog


def test_denial_log_limits_command_count_and_denial_count():
    denial_log = DenialLog()
    command_ids = [denial_log.register_command() for _ in range(MAX_REGISTERED_COMMANDS + 1)]
    for index in range(MAX_DENIALS_PER_COMMAND + 50):
        denial_log.add_denial(None, Denial("connect", f"host{index}:80", "", "proxy", ""))
    assert denial_log.get_denials(command_ids[0]) == []
    assert len(denial_log.get_denials(command_ids[-1])) == MAX_DENIALS_PER_COMMAND
