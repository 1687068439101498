from duly.graph.retries import RetryPolicy


def test_delays_grow_up_to_their_ceiling():
    policy = RetryPolicy(2, factor=3, max_delay=20)
    assert [policy.delay(retries) for retries in (0, 1, 2, 3, 10**6)] == [2, 6, 18, 20, 20]


def test_jitter_stays_within_each_delay():
    delays = {RetryPolicy(2, jitter=True).delay(1) for _ in range(100)}
    assert len(delays) > 1 and 0 <= min(delays) <= max(delays) <= 4


def test_a_wait_that_a_service_asks_for_outranks_the_ceiling_and_jitter():
    assert RetryPolicy(1, max_delay=5, jitter=True).delay(9, retry_after=60) == 60


def test_retries_are_unlimited_unless_a_limit_is_given():
    assert [RetryPolicy(1, max_retries=2).allows(n) for n in range(3)] == [True, True, False]
    assert RetryPolicy(1).allows(10**6) and not RetryPolicy(1, max_retries=0).allows(0)
