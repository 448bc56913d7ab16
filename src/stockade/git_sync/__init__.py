"""`--git commit`: a private git directory, from which only checked changes are imported.

The modules call that directory the "view". `command_hooks` is the entry point. `site` and `store` create
the view, and `exchange` synchronizes it in both directions:

- From the host, before a command: `mirror` and `copies`.
- To the host, after a command: `changes` reads the view. `transfer` has the objects checked (`objects`,
  `vetting`, `history`, `guard`), and then applies refs (`updates`), the index (`staging`) and the `stash`.

`renames` and `lures` detect file and directory renames that would misdirect a later merge. `refs`, `packed`,
`reflog`, `index`, `cachedtrees` and `diffs` parse git's formats.
"""
