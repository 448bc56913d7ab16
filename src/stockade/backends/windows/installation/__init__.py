"""The state that `stockade setup` stores, and the selection of an account from it.

setup_record  the registry value that describes the accounts
identity      the account and the mode in which a sandbox's commands run
"""
