"""Run commands as with `subprocess`, and print the denials."""

import tempfile

from stockade import Policy, Sandbox

with tempfile.TemporaryDirectory() as workspace, Sandbox(Policy.load(workspace=workspace)) as sandbox:
    result = sandbox.run("echo hello > note && cat note", shell=True, capture_output=True, text=True)
    print(result.stdout, end="")

    result = sandbox.run("touch ~/.stockade-example", shell=True, capture_output=True)
    for denial in result.denials:
        print(denial)
