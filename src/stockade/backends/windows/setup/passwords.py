"""Generates the accounts' passwords and stores them in the installation record, in the elevated program."""

from __future__ import annotations

import secrets
import sys
from collections.abc import Sequence

assert sys.platform == "win32"

from stockade.backends.windows.installation import setup_record
from stockade.backends.windows.installation.setup_record import (
    ACCOUNT_NAMES,
    GROUP_NAME,
    Account,
    Installation,
)
from stockade.backends.windows.plan.account_kinds import PROXY_PORTS
from stockade.backends.windows.setup import principals
from stockade.backends.windows.setup.idempotent_steps import StepExecutor
from stockade.backends.windows.win32 import accounts, dpapi, registry
from stockade.backends.windows.win32.api import Win32Error

# ERROR_LOGON_FAILURE, ERROR_PASSWORD_EXPIRED, ERROR_PASSWORD_MUST_CHANGE and ERROR_ACCOUNT_LOCKED_OUT.
_PASSWORD_REJECTED_ERRORS = (1326, 1330, 1907, 1909)
_NO_PASSWORD = b"\0"  # Decryption of this value fails. The record's format cannot represent an empty value.


def generate_password() -> str:
    # The suffix has each character class that a password policy may require.
    return secrets.token_urlsafe(27) + "aA1!"


class PasswordStore:
    """The installation record while setup updates it. `sids_by_name` includes the group and each account."""

    def __init__(
        self,
        executor: StepExecutor,
        sids_by_name: dict[str, str],
        previous_installation: Installation | None,
        owner_sids: Sequence[str],
        waivers: Sequence[str],
    ) -> None:
        self._executor = executor
        self._sids_by_name = sids_by_name
        self._has_previous_record = previous_installation is not None
        self._encrypted_passwords = dict.fromkeys(ACCOUNT_NAMES, _NO_PASSWORD)
        if previous_installation:
            owner_sids = (*previous_installation.owner_sids, *owner_sids)
            waivers = (*previous_installation.waivers, *waivers)
            # If the key's DACL has changed, a command may have read the password of an online account.
            if registry.has_key_dacl(
                setup_record.REGISTRY_KEY,
                _build_key_sddl(previous_installation.group_sid, previous_installation.owner_sids),
            ):
                self._encrypted_passwords |= {
                    account.name: account.encrypted_password
                    for account in previous_installation.accounts
                    if account.sid == sids_by_name[account.name]
                }
        self._owner_sids, self._waivers = tuple(sorted(set(owner_sids))), tuple(sorted(set(waivers)))

    def restrict_registry_key(self) -> None:
        """Set the key's DACL. Call this before storing a password, which any local account can decrypt."""
        key_sddl = _build_key_sddl(self._sids_by_name[GROUP_NAME], self._owner_sids)

        def set_dacl() -> None:
            # Exposed passwords are erased first, because a correct DACL would hide that they were exposed.
            if self._has_previous_record and _NO_PASSWORD in self._encrypted_passwords.values():
                self._save_record(is_finished=False)
            registry.set_key_dacl(setup_record.REGISTRY_KEY, key_sddl)

        self._executor.ensure_applied(
            f"let only {' and '.join(('administrators', *self._owner_sids))} "
            f"read HKLM\\{setup_record.REGISTRY_KEY}",
            lambda: registry.has_key_dacl(setup_record.REGISTRY_KEY, key_sddl),
            set_dacl,
        )

    def can_log_on(self, account_name: str) -> bool:
        if self._executor.dry_run:
            # This raises Win32Error for a user who is not yet an owner, and so cannot check the password.
            registry.read_value(setup_record.REGISTRY_KEY, setup_record.REGISTRY_VALUE_NAME)
        try:
            password = dpapi.decrypt_password(self._encrypted_passwords[account_name], account_name).decode()
        except Win32Error:
            return False  # No password is stored, or the DPAPI machine key changed, as in a cloned image.
        if self._executor.dry_run:
            return True  # A failed logon would count toward the lockout threshold.
        try:
            accounts.verify_credentials(account_name, password)
        except Win32Error as error:
            if error.code not in _PASSWORD_REJECTED_ERRORS:
                raise
            return False
        return True

    def reset_password(self, account_name: str) -> None:
        password = generate_password()
        self._encrypted_passwords[account_name] = dpapi.encrypt_password(password.encode(), account_name)
        # Clients reject an unfinished record, so none logs on with a stale password while setup runs.
        self._save_record(is_finished=False)
        accounts.set_password(account_name, password)
        # The logon attempt with the old password may have locked the account.
        accounts.set_user_flags(account_name, principals.ENABLED_FLAGS)

    def record_finished_setup(self) -> None:
        waiver_clause = f", with the waiver of {', '.join(self._waivers)}" if self._waivers else ""
        self._executor.ensure_applied(
            f"record the finished setup in HKLM\\{setup_record.REGISTRY_KEY}{waiver_clause}",
            lambda: principals.read_installation_if_valid() == self._build_record(is_finished=True),
            lambda: self._save_record(is_finished=True),
        )

    def _build_record(self, *, is_finished: bool) -> Installation:
        sandbox_accounts = tuple(
            Account(name, self._sids_by_name[name], self._encrypted_passwords[name]) for name in ACCOUNT_NAMES
        )
        return Installation(
            self._sids_by_name[GROUP_NAME],
            sandbox_accounts,
            PROXY_PORTS,
            self._owner_sids,
            self._waivers,
            is_finished,
        )

    def _save_record(self, *, is_finished: bool) -> None:
        registry.write_value(
            setup_record.REGISTRY_KEY,
            setup_record.REGISTRY_VALUE_NAME,
            self._build_record(is_finished=is_finished).to_lines(),
        )


def _build_key_sddl(group_sid: str, owner_sids: Sequence[str]) -> str:
    """Return the key's DACL. It denies `group_sid`, because an owner may be a group with sandbox accounts."""
    return f"D:P(D;;KA;;;{group_sid})(A;;KA;;;SY)(A;;KA;;;BA)" + "".join(
        f"(A;;KR;;;{sid})" for sid in owner_sids
    )
