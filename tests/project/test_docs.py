"""Each link in the manual resolves, and each fenced block is run, loaded or compared with real output."""

import json
import os
import re
import shlex
import subprocess
import tomllib

import pytest
from support.doc_examples.example_runner import ExampleRunner
from support.doc_examples.pages import BLOCKS, CHECKOUT_DIRECTORY, PAGES, Block, iter_blocks
from support.marks import IS_LINUX
from support.probes import write_file
from support.proxy.fake_network import start_fake_network

from stockade import Policy
from stockade.backends.windows.filesystem import acl_journal
from stockade.cli.argument_parser import build_policy, parse_arguments
from stockade.cli.main import SUBCOMMAND_NAMES, import_subcommand
from stockade.proxy.server.access_control import AccessControl
from stockade.proxy.server.errors import RequestDeniedError

# Commands that would change this machine or need another one are only parsed. Every other command is run.
UNSAFE_COMMAND_PATTERN = re.compile(
    r"""stockade\ (setup|uninstall)(?!\ --dry-run)
    | sudo\ apt\ install | docker\ run | claude\ mcp\ add
    | python3\ -m\ venv\ --upgrade-deps\ ~/\.stockade-env
    | uv\ tool\ install | pip\ install\ '\.  # .ci/linux-paths runs the installation.
    | (STOCKADE_STRESS=full\ )?(?P<script>scripts/test | benchmarks/run | \.ci/run)
    | python\ (-[IP]\ )?-m\ stockade\.backends\.windows\.setup  # See test_documented_setup.py.
    """,
    re.VERBOSE,
)
STOCKADE_ARGUMENTS_PATTERN = re.compile(r"(?:^|-- |/bin/)stockade (.*)")
EXTRAS = tomllib.loads((CHECKOUT_DIRECTORY / "pyproject.toml").read_text())["project"][
    "optional-dependencies"
]


@pytest.fixture(scope="module")
def fake_network(tmp_path_factory):
    if not IS_LINUX:
        pytest.skip("the examples run in a network namespace")
    with start_fake_network(tmp_path_factory.mktemp("fake_network")) as fake_network:
        yield fake_network


@pytest.fixture
def example_runner(environment, fake_network):
    return ExampleRunner(environment, fake_network)


def assert_shell_block_succeeds(block, example_runner):
    for line in block.commands:
        if unsafe_match := UNSAFE_COMMAND_PATTERN.match(line):
            subprocess.run(["sh", "-n", "-c", line], check=True)
            assert not unsafe_match["script"] or os.access(
                CHECKOUT_DIRECTORY / unsafe_match["script"], os.X_OK
            )
            for argv in STOCKADE_ARGUMENTS_PATTERN.findall(line):
                assert_arguments_parse(shlex.split(argv, comments=True))
        else:
            result = example_runner.run_shell_line(line)
            assert result.returncode == 0, f"{line}\n{result.stdout}"


def assert_arguments_parse(argv):
    name, *arguments = argv
    subcommand = import_subcommand(name).SUBCOMMAND
    parsed_options, _ = parse_arguments(subcommand, arguments)
    if subcommand.has_policy_options:
        build_policy(parsed_options)


def assert_transcript_matches(block, example_runner):
    """In a transcript, /home/me stands for the project's parent directory."""
    preamble, *steps = re.split(r"^\$ ", block.text, flags=re.MULTILINE)
    assert not preamble
    for step in steps:
        line, _, expected_output = step.partition("\n")
        assert example_runner.run_shell_line(line).stdout == expected_output.replace(
            "/home/me", str(example_runner.project.parent)
        )


def assert_python_block_succeeds(block, example_runner):
    result = example_runner.run_program(block.text)
    assert result.returncode == 0, result.stdout
    if "stockade.integrations" in block.text:
        assert (example_runner.project / "fixed").exists()
    else:
        assert result.stdout


def assert_config_loads(block, example_runner):
    file = write_file(example_runner.home / "config.toml", block.text)
    assert Policy.load(file, workspace=example_runner.project).config_file == str(file)
    assert_servers_are_valid(tomllib.loads(block.text).get("mcp_servers", {}))


def assert_client_settings_are_valid(block, _):
    (servers,) = json.loads(block.text).values()
    assert servers
    assert_servers_are_valid(servers)


def assert_servers_are_valid(servers):
    for server in servers.values():
        assert os.path.basename(server["command"]) == "stockade"
        assert_arguments_parse(server["args"])


def assert_journal_loads(block, example_runner):
    write_file(example_runner.home / acl_journal.JOURNAL_FILE_NAME, block.text)
    journal = acl_journal.AclJournal(str(example_runner.home), report_progress=pytest.fail)
    journal.load()
    assert list(journal.get_aces()) == list(json.loads(block.text)["paths"])


def assert_synopsis_matches(block, _):
    lines = {line.split()[1]: line for line in block.commands}
    assert set(lines) == set(SUBCOMMAND_NAMES)
    for name, line in lines.items():
        subcommand = import_subcommand(name).SUBCOMMAND
        parts = ["stockade", name, "[POLICY]" if subcommand.has_policy_options else ""]
        for option in subcommand.options:
            parts.append(f"[{option.flags.split()[-1]} {option.metavar}".rstrip() + "]")
        assert line.split() == " ".join([*parts, subcommand.operands]).split()


def assert_proxy_denial_matches(block, _):
    with pytest.raises(RequestDeniedError) as raised:
        AccessControl([], shares_loopback=False).check_host("example.com", 443)
    assert block.text == f"{raised.value}\n"


def assert_mcp_reply_matches(block, example_runner):
    """The page's /srv/data is a directory outside the project."""
    directory = example_runner.project.parent / "shared"
    result = example_runner.run_program(f"""
from mcp import Client
from stockade import AsyncSandbox, Policy
from stockade.integrations.mcp.tools import build_server
async with AsyncSandbox(Policy.load()) as sandbox, Client(build_server(sandbox)) as client:
    print((await client.call_tool("run", {{"command": "touch {directory}/new"}})).content[0].text, end="")
""")
    assert result.stdout == block.text.replace("/srv/data", str(directory))


def assert_diagram_matches(block, _):
    assert re.search(r"\bPolicy -> PathRules\b.* Result$", block.text, re.MULTILINE)


# A block's language, a pattern for the start of its text, and its check. The first matching row applies.
CHECKS = [
    ("sh", "", assert_shell_block_succeeds),
    ("console", "", assert_transcript_matches),
    ("python", "", assert_python_block_succeeds),
    ("toml", "", assert_config_loads),
    ("json", r'\{\s*"(mcpServers|servers)"', assert_client_settings_are_valid),
    ("json", r'\{"format": \d+, "paths"', assert_journal_loads),
    ("|text", r"stockade run \[POLICY\]", assert_synopsis_matches),
    ("|text|bat|powershell", "stockade |python ", assert_shell_block_succeeds),
    ("|text", "Stockade blocked", assert_proxy_denial_matches),
    ("|text", "exit status", assert_mcp_reply_matches),
    ("|text", "flags, config", assert_diagram_matches),
]


def select_check(block):
    for language, prefix_pattern, check in CHECKS:
        if re.fullmatch(language, block.language) and re.match(prefix_pattern, block.text):
            return check
    pytest.fail(f"nothing checks the block at {block.location}; add a row to CHECKS")


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.location)
def test_code_block_passes_its_check(block, example_runner):
    select_check(block)(block, example_runner)


def test_code_block_of_unknown_kind_fails(tmp_path):
    page = write_file(tmp_path / "new.md", "1. A list\n\n   ~~~yaml\n   a: 1\n   ~~~\n")
    (block,) = iter_blocks(page)
    assert block == Block("new.md:3", "yaml", "a: 1\n")
    with pytest.raises(pytest.fail.Exception, match="nothing checks"):
        select_check(block)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_and_extras_exist(page):
    text = page.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)
    assert set(re.findall(r"(?:stockade|'\.)\[([\w-]+)\]", text)) <= set(EXTRAS)
