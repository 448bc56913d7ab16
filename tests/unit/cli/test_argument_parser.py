import argparse

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.cli import run
from stockade.cli.argument_parser import POLICY_OPTIONS, UsageError, build_policy, parse_arguments

OPTIONS = (*run.SUBCOMMAND.options, *POLICY_OPTIONS)


@st.composite
def draw_option_argv(draw):
    option = draw(st.sampled_from(OPTIONS))
    flag = draw(st.sampled_from(option.flags.split()))
    value = draw(st.text("aé =-/", min_size=1).filter(lambda text: text[0] not in "-="))
    inline_form = flag + "=" * flag.startswith("--") + value
    return draw(st.sampled_from([[flag, value], [inline_form]])) if option.metavar else [flag]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(draw_option_argv(), max_size=5),
    st.lists(st.sampled_from(["x", "--network", "-C", "--", ""]), max_size=3),
)
def test_parse_arguments_matches_argparse_and_preserves_command(option_argvs, command_args):
    reference_parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    for option in OPTIONS:
        action = "append" if option.is_repeatable else "store" if option.metavar else "store_true"
        reference_parser.add_argument(*option.flags.split(), dest=option.key, action=action)
    flags = [arg for option_argv in option_argvs for arg in option_argv]
    expected = vars(reference_parser.parse_args(flags)), ["make", *command_args]
    assert parse_arguments(run.SUBCOMMAND, [*flags, "--", "make", *command_args]) == expected
    assert parse_arguments(run.SUBCOMMAND, [*flags, "make", *command_args]) == expected


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--netwrok"], "did you mean '--network'"),
        (["--write", "--", "x"], "needs a value"),
        (["--network=no"], "no value"),
    ],
)
def test_parse_arguments_invalid_flag_raises_specific_error(argv, message):
    with pytest.raises(UsageError, match=message):
        parse_arguments(run.SUBCOMMAND, argv)


def test_build_policy_flags_extend_config_file(tmp_path):
    (config_path := tmp_path / "c.toml").write_text('hidden = ["a"]\nmode = "read-only"\nenv = {A = "1"}')
    flags = f"--config {config_path} --hide b --mode workspace-write --env B= --env C --publish 80".split()
    policy = build_policy(parse_arguments(run.SUBCOMMAND, flags)[0])
    assert (policy.hidden, policy.mode, policy.publish) == (("a", "b"), "workspace-write", (80,))
    assert policy.env == {"A": "1", "B": "", "C": None}
