"""Rerun one command with the grants for its denials. The sandbox's own policy does not change."""

import tempfile

from stockade import Policy, Sandbox


def approve_safe_grants(denials):
    """Approve each grant that has no warning. A real application would prompt its user here."""
    for denial in denials:
        print("asked:", denial)
    return [denial.grant for denial in denials if denial.grant and not denial.grant.warning]


with (
    tempfile.TemporaryDirectory() as workspace,
    Sandbox(Policy.load(workspace=workspace).replace(mode="read-only")) as sandbox,
):
    result = sandbox.run(["touch", "./one"], capture_output=True, approve=approve_safe_grants)
    print("approved:", result.returncode)
    result = sandbox.run(["touch", "./two"], capture_output=True)
    print("afterwards:", result.returncode)
