"""Win32 declarations under Microsoft's names, and thin wrappers around them. No module contains policy.

- `api` declares functions, and converts errors, handles, SIDs and SDDL. `com` calls COM objects.
- `files`, `registry`, `security`, `processes`, `jobs`, `console` and `desktops` wrap one object type each.
- `accounts`, `lsa`, `dpapi`, `wfp`, `firewall` and `shell` wrap the services that setup uses.
"""
