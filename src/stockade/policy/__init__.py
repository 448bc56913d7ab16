"""What commands are allowed to do. The client resolves a `Policy` into `PathRules`, which backends enforce.

model               `Policy`, the user's request
resolver            a policy and the file system -> `PathRules`
rules               `Rule`, `PathRules` and the matching of a path
globs               bounded expansion of the `hidden` patterns
environment_filter  the removal of secret environment variables
config              config files -> validated `Policy` fields
git                 the paths from which git loads config and hooks
base                the leaf modules that the others share
"""
