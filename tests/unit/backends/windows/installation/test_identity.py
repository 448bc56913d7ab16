"""The selection of the account under which a policy's commands run."""

import pytest

from stockade.backends.windows.installation import identity
from stockade.backends.windows.installation.setup_record import ACCOUNT_NAMES, Account, Installation
from stockade.backends.windows.plan.account_kinds import OFFLINE
from stockade.common.errors import CannotEnforce, SetupRequired
from stockade.policy.model import Policy

USER_SID = "S-1-5-21-1-2-3-1001"
ACCOUNTS = tuple(Account(name, f"sid of {name}", b"") for name in ACCOUNT_NAMES)
INSTALLATION = Installation(
    "group", ACCOUNTS, range(10, 20), (USER_SID,), ("network.dns", "network.token"), True
)


def select_identity(policy, installation=INSTALLATION, locked_sids=()):
    return identity.select_identity(policy, installation, USER_SID, lambda sid: sid not in locked_sids)


def test_unelevated_mode_requires_waiver_of_every_gap():
    with pytest.raises(SetupRequired, match=r"(?s)stockade setup.*--waive writes\.delete") as error_info:
        select_identity(Policy(waive=["network", "secrets", "processes"]), installation=None)
    assert "network.advisory" not in str(error_info.value)
    policy = Policy(network=True, waive=["secrets", "processes", "writes.delete"])
    assert select_identity(policy, installation=None).account is None


@pytest.mark.parametrize(
    ("policy_fields", "expected_account_name"),
    [
        ({"waive": ["writes", "network", "secrets", "processes"]}, "StockadeOffline"),
        ({"allow_hosts": ["pypi.org", "localhost:5432"]}, "StockadeOffline"),
        ({"allow_hosts": ["localhost"], "publish": [3000]}, "StockadeLoopback"),
        ({"network": True}, "StockadeOnline"),
    ],
)
def test_network_policy_determines_account_kind(policy_fields, expected_account_name):
    assert select_identity(Policy(**policy_fields)).account.name == expected_account_name


@pytest.mark.parametrize("allow_hosts", [[], ["localhost"]])
def test_unwaived_permanent_network_gaps_are_rejected(allow_hosts):
    with pytest.raises(CannotEnforce, match=r"--waive network\.dns --waive network\.token"):
        select_identity(Policy(allow_hosts=allow_hosts), INSTALLATION.replace(waivers=()))


def test_account_is_shared_only_if_all_are_locked_and_gap_is_waived():
    offline_sids = [account.sid for account in INSTALLATION.get_accounts(OFFLINE)]
    assert select_identity(Policy(), locked_sids=offline_sids[:2]).account.name == "StockadeOffline3"
    assert select_identity(Policy(network=True), locked_sids=offline_sids).gaps == ()
    with pytest.raises(CannotEnforce, match=r"writes\.shared: all 8 StockadeOffline accounts"):
        select_identity(Policy(), locked_sids=offline_sids)
    shared_identity = select_identity(Policy(waive=["writes.shared"]), locked_sids=offline_sids)
    assert shared_identity.account.sid == offline_sids[-1]


def test_publish_without_loopback_access_is_rejected():
    with pytest.raises(CannotEnforce, match="--allow-host localhost"):
        select_identity(Policy(publish=[3000]))
