"""`stockade explain`: prints the effective policy, or the access to each of the specified paths."""

from __future__ import annotations

import os

from stockade.cli.argument_parser import JSON_OPTION, Subcommand, UsageError, build_policy
from stockade.cli.output import GREEN, RED, YELLOW, format_bold, format_colored
from stockade.common.text import escape_control_characters
from stockade.denials.path_access import PathAccess, describe_path_access
from stockade.policy.environment_filter import filter_host_environment, get_explicit_environment
from stockade.policy.resolver import resolve_policy
from stockade.policy.rules import HIDDEN, PRIVATE, READ, WRITE, PathRules, Rule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

SUBCOMMAND = Subcommand(
    summary="show the effective policy, or the access to a path and the rule that determines it",
    operands="[PATH...]",
    options=(JSON_OPTION,),
    notes="Nothing is run or changed. Variables are listed by name, never with their values.",
    examples=(
        "stockade explain",
        "stockade explain ~/.ssh/id_ed25519 .git/config src",
        "stockade explain --write ../shared --json",
    ),
)
_ACCESS_COLORS = {WRITE: GREEN, PRIVATE: GREEN, READ: YELLOW, HIDDEN: RED}
_LABEL_WIDTH, _LINE_WIDTH = 13, 100
_MAX_SECTION_LINES = 12


def main(parsed_options: dict[str, Any], paths: list[str]) -> int:
    if "" in paths:
        raise UsageError("a PATH cannot be empty")
    rules = resolve_policy(build_policy(parsed_options))
    path_accesses = [describe_path_access(rules, path) for path in paths]
    if "json" in parsed_options:
        import json

        print(json.dumps(_build_json_document(rules, path_accesses), indent=2))
    else:
        print(
            *(map(_format_path_access, path_accesses) if path_accesses else _format_overview(rules)), sep="\n"
        )
    return 0


def _list_variable_changes(rules: PathRules) -> dict[str, list[str]]:
    """Return the names of the host variables that the policy removes, and of those that it sets."""
    explicit_env = get_explicit_environment(rules.policy, os.environ)
    command_env = filter_host_environment(rules.policy, os.environ) | explicit_env
    removed_names = [
        name
        for name, value in os.environ.items()
        if name not in explicit_env and command_env.get(name) != value
    ]
    return {"removed": sorted(removed_names), "set": sorted(explicit_env)}


def _build_json_document(rules: PathRules, path_accesses: list[PathAccess]) -> dict[str, Any]:
    return {
        "version": 1,
        "policy": rules.policy.as_dict() | {"env": sorted(rules.policy.env)},
        "rules": [rule.as_dict() | {"exists": os.path.lexists(rule.path)} for rule in rules.sorted_rules],
        "pinned": rules.get_rename_protected_paths(),
        "environment": _list_variable_changes(rules),
        "paths": [
            path_access.as_dict()
            | {
                "rule": path_access.rule.as_dict(),
                "read": path_access.rule.is_readable,
                "write": path_access.rule.is_writable,
            }
            for path_access in path_accesses
        ],
    }


def _format_path_access(path_access: PathAccess) -> str:
    rule = path_access.rule
    details = [] if path_access.real_path == path_access.path else [f"resolves to {path_access.real_path}"]
    details.append(f"rule: {rule.reason} ({rule.path})" if rule.path else f"rule: {rule.reason}")
    details += path_access.notes
    summary = format_colored(path_access.summary, _ACCESS_COLORS[rule.access])
    heading = f"{format_bold(escape_control_characters(path_access.path))}: {summary}"
    return "\n  ".join([heading, *map(escape_control_characters, details)])


def _format_overview(rules: PathRules) -> Iterator[str]:
    policy = rules.policy
    rules_by_access = {
        access: [rule for rule in rules.sorted_rules if rule.access == access] for access in _ACCESS_COLORS
    }
    # A default protected path is listed only in a writable directory; elsewhere it is read-only anyway.
    protected_rules = [
        rule
        for rule in rules_by_access[READ]
        if rule.by_user or rules.match_parent_rule(rule.path).is_writable
    ]
    hidden_rules = [rule for rule in rules_by_access[HIDDEN] if rule.by_user or os.path.lexists(rule.path)]
    hidden_lines = _format_rules_by_reason(rules, hidden_rules)
    if missing_count := len(rules_by_access[HIDDEN]) - len(hidden_rules):
        hidden_lines.append(f"and {missing_count} default hidden paths that do not exist")
    variable_changes = _list_variable_changes(rules)
    host_lines = _wrap_items(policy.allow_hosts, "only these hosts") or ["off"]
    limits = {"bytes of memory": policy.max_memory, "processes": policy.max_processes}
    sections = {
        "workspace": [f"{policy.workspace} ({policy.mode})"],
        "config": [policy.config_file or "none"],
        "writable": _format_rules_by_reason(rules, rules_by_access[WRITE]) or ["nothing"],
        "protected": _format_rules_by_reason(rules, protected_rules),
        "private": _wrap_items(
            (_abbreviate_path(rules, rule.path) for rule in rules_by_access[PRIVATE]),
            "writes do not reach the host",
        ),
        "hidden": hidden_lines,
        "elsewhere": ["read-only"],
        "git": ["commits reach the repository" if policy.git == "commit" else "read-only"],
        "network": ["all IP traffic"] if policy.network else host_lines,
        "published": _wrap_items(map(str, policy.publish)),
        "sockets": _wrap_items(rules.scan_results.sockets),
        "devices": _wrap_items(rules.scan_results.devices),
        "variables": (_wrap_items(variable_changes["removed"], "removed") or ["none removed"])
        + _wrap_items(variable_changes["set"], "set by the policy"),
        "limits": _wrap_items(f"{limit:,} {unit}" for unit, limit in limits.items() if limit),
        "waived": _wrap_items(policy.waive),
    }
    for label, lines in sections.items():
        if len(lines) > _MAX_SECTION_LINES:
            lines[_MAX_SECTION_LINES - 1 :] = ["and more, which --json lists"]
        for index, line in enumerate(lines):
            yield (
                " " * _LABEL_WIDTH if index else format_bold(label.ljust(_LABEL_WIDTH))
            ) + escape_control_characters(line)


def _format_rules_by_reason(rules: PathRules, selected_rules: list[Rule]) -> list[str]:
    paths_by_reason: dict[str, list[str]] = {}
    for rule in sorted(selected_rules, key=lambda rule: not rule.by_user):
        paths_by_reason.setdefault(rule.reason, []).append(_abbreviate_path(rules, rule.path))
    return [line for reason, paths in paths_by_reason.items() for line in _wrap_items(paths, reason)]


def _abbreviate_path(rules: PathRules, path: str) -> str:
    for directory, abbreviation in ((rules.policy.workspace, "."), (rules.host.home_directories[0], "~")):
        if rules.path_style.contains(directory, path) and os.path.dirname(directory) != directory:
            return abbreviation + path[len(directory) :]
    return path


def _wrap_items(items: Iterable[str], annotation: str = "") -> list[str]:
    """Join `items` into lines. A line breaks only between items, because a path may contain spaces."""
    lines: list[str] = []
    for item in items:
        if lines and _LABEL_WIDTH + len(lines[-1]) + len(item) + 2 <= _LINE_WIDTH:
            lines[-1] += "  " + item
        else:
            lines.append(item)
    if lines and annotation:
        lines[-1] += f"  ({annotation})"
    return lines
