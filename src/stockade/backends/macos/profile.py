"""Translates path rules into a Seatbelt profile, in Apple's Sandbox Profile Language (SBPL).

The functions are pure, so they can be tested on any platform. The runner builds the profile, and the client
compares profiles to detect changed rules. Each path is a profile parameter, so none needs quoting.
"""

from __future__ import annotations

from stockade.backends.macos import profile_services
from stockade.common.errors import PolicyError
from stockade.common.record import Record
from stockade.policy.rules import DEFAULT_RULE, HIDDEN, WRITE, PathRules, Rule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

# The profile parameters that the runner sets to the tags of `process_tags`.
SANDBOX_TAG_PARAMETER, COMMAND_TAG_PARAMETER = "SANDBOX", "COMMAND"
MAX_PATH_COUNT = 2000
_MAX_PATH_BYTES = 1023
_DATA_VOLUME_PATH = "/System/Volumes/Data"
# APFS case-folds these to ASCII letters when it compares names: ligatures, sharp s, long s and Kelvin sign.
_ASCII_FOLDING_CHARACTERS = "\ufb00\ufb01\ufb02\ufb03\ufb04\ufb05\ufb06\u00df\u1e9e\u017f\u212a"
_MAX_VARIANTS_PER_NAME = 64


class SandboxLayout(Record):
    """The inputs of a profile that belong to one sandbox instance and not to its path rules."""

    private_directories: tuple[str, ...] = ()  # The only directories in which commands may bind Unix sockets.
    proxy_port: int | None = None
    host_sockets: tuple[str, ...] = ()  # Unix sockets that host processes have bound in a writable root.
    # The profile omits the case-folding variants of these paths, which cannot be created while they exist.
    protected_paths_without_variants: tuple[str, ...] = ()


class SeatbeltProfile(Record):
    text: str
    parameters: dict[str, str]  # The path for each parameter name in `text`.


def plan_profile(rules: PathRules, layout: SandboxLayout) -> SeatbeltProfile:
    """Return the profile that enforces `rules`. Raise `PolicyError` if it would exceed a limit of macOS."""
    layout_rules = [
        *(
            Rule(path, WRITE, "scratch", "private to this sandbox", True)
            for path in layout.private_directories
        ),
        Rule("/dev", HIDDEN, "default", "devices are allowed individually"),
    ]
    # Listing the host's sockets as symlinks makes their ancestors rename-protected. A command could otherwise
    # move an ancestor into a private directory, where the profile allows connect().
    scan_results = rules.scan_results.replace(symlinks=(*rules.scan_results.symlinks, *layout.host_sockets))
    rules = PathRules(rules.policy, rules.host, [*rules.sorted_rules, *layout_rules], scan_results)
    builder = _PathFilterBuilder()
    lines = [
        profile_services.BASE_PROFILE,
        f'(allow mach-lookup (global-name (param "{SANDBOX_TAG_PARAMETER}"))'
        f' (global-name (param "{COMMAND_TAG_PARAMETER}")))',
        *_iter_file_rules(rules, frozenset(layout.protected_paths_without_variants), builder),
        *_iter_socket_rules(rules, layout, builder),
        *profile_services.iter_network_rules(rules.policy, layout.proxy_port),
    ]
    return SeatbeltProfile(
        "\n".join(filter(None, lines)), {name: path for path, name in builder.parameter_names.items()}
    )


def _iter_file_rules(
    rules: PathRules, protected_paths_without_variants: frozenset[str], builder: _PathFilterBuilder
) -> Iterator[str]:
    # Regions never overlap, so the result does not depend on the precedence of Seatbelt's rules.
    readable_regions = _find_regions(rules, lambda rule: rule.is_readable)
    writable_regions = _find_regions(rules, lambda rule: rule.is_writable)
    for excluded_paths in writable_regions.values():
        excluded_paths += [
            variant
            for path in excluded_paths
            if rules.match_rule(path).is_readable and path not in protected_paths_without_variants
            for variant in _list_case_folding_variants(path)
        ]
    yield _format_rule(
        "allow file-read* file-clone process-exec", builder.build_region_filters(readable_regions, "subpath")
    )
    # A hard link is a second path through which a file can be written, so only writable files may be linked.
    yield _format_rule(
        "allow file-write* file-link", builder.build_region_filters(writable_regions, "subpath", "literal")
    )
    yield _format_rule(
        "allow file-read* file-write-data file-ioctl",
        builder.build_filters("subpath", rules.scan_results.devices),
    )
    # `ls -l` calls lstat() on hidden paths, and realpath() calls it on each ancestor of an unhidden path.
    metadata_paths = [path for excluded_paths in readable_regions.values() for path in excluded_paths]
    metadata_paths += [
        ancestor
        for region_root in readable_regions
        for ancestor in _iter_parent_directories(region_root)
        if not rules.match_rule(ancestor).is_readable
    ]
    yield _format_rule("allow file-read-metadata", builder.build_filters("literal", metadata_paths))
    # Seatbelt matches paths by name. Renaming a directory would move its contents out of a restricted path,
    # and renaming a populated directory into position would move contents into one.
    roots = [rule.path for rule in rules.sorted_rules if rule.is_writable]
    creatable_roots = [root for root in roots if _is_creatable_root(rules, root)]
    rename_protected_paths = [
        *rules.get_rename_protected_paths(),
        *(root for root in roots if root not in creatable_roots),
    ]
    yield _format_rule(
        "deny file-write-unlink file-write-create", builder.build_filters("literal", rename_protected_paths)
    )
    yield _format_rule("deny file-write-unlink", builder.build_filters("literal", creatable_roots))
    # clonefile() on a directory would also copy the hidden files beneath it.
    yield "(deny file-clone (vnode-type DIRECTORY))"


def _is_creatable_root(rules: PathRules, root: str) -> bool:
    """Return whether `root` is inside another writable root and contains no restricted path.

    Commands may create such a root, which `git init` under `--write .git` requires.
    """
    restricted_paths = [
        *rules.scan_results.symlinks,
        *(rule.path for rule in rules.sorted_rules if not rule.is_writable),
    ]
    return rules.match_parent_rule(root).is_writable and not any(
        rules.path_style.contains(root, path) for path in restricted_paths
    )


def _iter_socket_rules(rules: PathRules, layout: SandboxLayout, builder: _PathFilterBuilder) -> Iterator[str]:
    """Yield rules that confine Unix sockets to the private directories and `allow_sockets`.

    Seatbelt identifies a socket only by its path, and a host process may have bound one at any other path.
    """
    private_filters = builder.build_filters("subpath", layout.private_directories)
    connect_filters = private_filters + builder.build_filters("subpath", rules.scan_results.sockets)
    yield _format_rule(
        "allow network-bind network-inbound",
        [f"(local unix-socket {path_filter})" for path_filter in private_filters],
    )
    yield _format_rule(
        "allow network-outbound", [f"(remote unix-socket {path_filter})" for path_filter in connect_filters]
    )
    exclusions = "".join(f" (require-not {path_filter})" for path_filter in private_filters)
    yield f"(deny file-write-unlink file-link (require-all (vnode-type SOCKET){exclusions}))"


def _find_regions(rules: PathRules, is_allowed: Callable[[Rule], bool]) -> dict[str, list[str]]:
    """Return the regions in which `is_allowed` holds. A region is a root and its excluded descendants."""
    regions: dict[str, list[str]] = {"/": []} if is_allowed(DEFAULT_RULE) else {}
    roots_by_key = {"": "/"}
    for rule in rules.sorted_rules:
        is_parent_allowed = is_allowed(rules.match_parent_rule(rule.path))
        if is_allowed(rule) and not is_parent_allowed:
            roots_by_key[rules.path_style.normalize_path(rule.path)] = rule.path
            regions[rule.path] = []
        elif is_parent_allowed and not is_allowed(rule):
            nearest_root = next(
                roots_by_key[key] for key in rules.path_style.iter_ancestors(rule.path) if key in roots_by_key
            )
            regions[nearest_root].append(rule.path)
    return regions


def _iter_parent_directories(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _format_rule(action: str, filters: list[str]) -> str:
    """Return an SBPL rule, or "" if `filters` is empty, because a rule without filters matches everything."""
    return "\n  ".join((f"({action}", *filters)) + ")" if filters else ""


class _PathFilterBuilder:
    """Formats SBPL path filters, and assigns a profile parameter to each distinct path."""

    def __init__(self) -> None:
        self.parameter_names: dict[str, str] = {}  # By path.

    def build_filters(self, filter_type: str, paths: Iterable[str]) -> list[str]:
        """Return a "literal" or "subpath" filter for each form of each of `paths`."""
        path_forms = dict.fromkeys(form for path in paths for form in _list_kernel_path_forms(path))
        return [f'({filter_type} (param "{self._assign_parameter(form)}"))' for form in path_forms]

    def build_region_filters(self, regions: dict[str, list[str]], *exclusion_types: str) -> list[str]:
        """Return filters that match `regions`, with a filter of each of `exclusion_types` per exclusion."""
        filters = []
        for root, excluded_paths in regions.items():
            exclusions = "".join(
                f" (require-not {path_filter})"
                for filter_type in exclusion_types
                for path_filter in self.build_filters(filter_type, excluded_paths)
            )
            filters += [
                f"(require-all {root_filter}{exclusions})" if exclusions else root_filter
                for root_filter in self.build_filters("subpath", [root])
            ]
        return filters

    def _assign_parameter(self, path: str) -> str:
        if path not in self.parameter_names:
            if (path_bytes := len(path.encode(errors="surrogateescape"))) > _MAX_PATH_BYTES:
                raise PolicyError(
                    f"the path {path[:60]!r}... has {path_bytes} bytes; "
                    f"the limit on macOS is {_MAX_PATH_BYTES} bytes"
                )
            if len(self.parameter_names) == MAX_PATH_COUNT:
                raise PolicyError(
                    f"this policy restricts more than {MAX_PATH_COUNT} paths, which is the limit on macOS; "
                    "hide or protect whole directories, or choose a workspace with fewer repositories in it"
                )
            self.parameter_names[path] = f"P{len(self.parameter_names)}"
        return self.parameter_names[path]


def _list_case_folding_variants(path: str) -> list[str]:
    """Return the non-ASCII variants of the last component of `path` that APFS treats as the same name.

    A command could otherwise create a missing protected path by using such a variant.
    """
    directory, _, name = path.rpartition("/")
    variants = [name]
    for variant in variants:  # The loop also visits the variants that it appends.
        for character in _ASCII_FOLDING_CHARACTERS:
            ascii_letters = character.casefold()
            for start_index in range(len(variant)):
                end_index = start_index + len(ascii_letters)
                new_variant = variant[:start_index] + character + variant[end_index:]
                if (
                    variant[start_index:end_index].lower() == ascii_letters
                    and new_variant not in variants
                    and len(variants) <= _MAX_VARIANTS_PER_NAME
                ):
                    variants.append(new_variant)
    return [f"{directory}/{variant}" for variant in variants[1:]]


def _list_kernel_path_forms(path: str) -> list[str]:
    """Return each form in which the kernel may report `path`, except for case, which Seatbelt folds."""
    forms = [path]
    if path.startswith(_DATA_VOLUME_PATH + "/"):  # realpath() does not resolve the data volume's firmlinks.
        forms.append(path.removeprefix(_DATA_VOLUME_PATH))
    if not path.isascii():
        from unicodedata import normalize

        forms += [normalize(normal_form, form) for form in forms for normal_form in ("NFC", "NFD")]
    return forms
