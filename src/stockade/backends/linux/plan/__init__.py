"""Pure functions that turn path rules into mounts, Landlock rules and a seccomp filter.

`kernel_features.py` predicts the gaps of each builder, and `mounts.py` plans the mount operations.
`restrictions.py` fills the `RestrictionSpec` of `restriction_spec.py`, with a filter from `seccomp.py`.
"""
