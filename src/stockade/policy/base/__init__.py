"""The leaf modules of `policy`, which import no other part of that package.

validators     the validation of each `Policy` field
network_rules  the syntax and presets of `allow_hosts`
host_info      the home, config and state directories
defaults       the default protected names, credential stores and caches
paths          path comparison, symlink resolution and bounded file reads
mountinfo      the parser of /proc/self/mountinfo
"""
