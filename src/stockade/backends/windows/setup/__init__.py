"""`stockade setup` and `stockade uninstall` for the Windows backend.

Run as the user:
    client               the two commands, each of which starts the elevated program at most once
    uac                  starts the elevated program and reads its output
    profile_read_plan    selects the parts of the user's profile that sandbox accounts may read
    profile_read_grants  applies that selection, mostly in a background process

Run as an administrator:
    elevated_main        the command line of the elevated program
    install              creates the accounts, logon rights and network filters
    passwords            generates and stores the accounts' passwords
    uninstall            reverses `install`

Used by both:
    idempotent_steps     checks, applies and verifies one change
    principals           finds the users and the group that setup manages
    file_acls            changes to files and their ACLs
    module_launcher      runs a module of Stockade in a new process
"""
