from stockade.common.polling import wait_until


def test_wait_until_condition_becomes_true_stops_polling():
    results = [False, False, True, False]
    assert wait_until(lambda: results.pop(0), timeout_seconds=60, interval_seconds=0)
    assert results == [False]


def test_wait_until_zero_timeout_checks_condition_once():
    calls = []
    assert not wait_until(lambda: calls.append("call"), timeout_seconds=0, interval_seconds=60)
    assert calls == ["call"]
