"""Runs Samba's implementation of the Windows access check, under the system's Python.

Each line of standard input is a JSON request, and each line of standard output is its JSON result.
"""

import json
import sys

from samba import NTSTATUSError
from samba.dcerpc import security
from samba.ndr import ndr_unpack
from samba.security import access_check


def is_access_granted(descriptor, sids, access_mask):
    token = security.token()
    token.sids = [security.dom_sid(sid) for sid in sids]
    token.num_sids = len(sids)
    try:
        access_check(descriptor, token, access_mask)
    except NTSTATUSError:
        return False
    return True


for line in sys.stdin:
    descriptor_hex, owner_sid, sids, access_mask = json.loads(line)
    descriptor = ndr_unpack(security.descriptor, bytes.fromhex(descriptor_hex))
    descriptor.owner_sid = security.dom_sid(owner_sid)
    print(json.dumps(is_access_granted(descriptor, sids, access_mask)), flush=True)
