import pytest
from harness import LIBRARIES, Driver, Proxy, Sidecar, wait_until


def test_libraries_exclude_each_other_with_increasing_tokens(drivers, name):
    observer = drivers["python"]
    holder = observer.hold_lock(name)
    waiters = []
    for driver in drivers.values():
        waiters.append(driver.start_call("lock", name))
        assert driver.get_error("lock", name, wait=0)["type"] == "LockBusyError"
    token = int(holder.lease["fencing_token"])
    while waiters:
        assert all(waiter.events.empty() for waiter in waiters)
        holder.finish()
        holder = wait_until(lambda: next((waiter for waiter in waiters if not waiter.events.empty()), None))
        waiters.remove(holder)
        previous_token, token = token, int(holder.wait_for("lease")["fencing_token"])
        assert token > previous_token
    holder.finish()


@pytest.mark.parametrize(("command", "expected"), [("fail", "RuntimeError"), ("cancel", "Cancelled")])
def test_lock_is_released_when_work_is_interrupted(driver, name, command, expected):
    scope = driver.hold_lock(name, cancellable=True)
    scope.send_command(command)
    assert scope.wait_for("error")["type"] == expected
    driver.hold_lock(name, wait=0).finish()


def test_cancellation_while_waiting_leaves_the_queue(driver, name):
    holder = driver.hold_lock(name)
    # A call within the fairness window would share the holder's znode. The holder is published after that window.
    wait_until(lambda: driver.call("inspect_lock", name)["holders"])
    waiter = driver.start_call("lock", name, cancellable=True)
    driver.wait_for_queue_length(name, 1)
    waiter.send_command("cancel")
    assert waiter.wait_for("error")["type"] == "Cancelled"
    driver.wait_for_queue_length(name, 0)
    holder.finish()
    driver.hold_lock(name).finish()


@pytest.mark.parametrize(
    ("options", "rejected_options", "expected"),
    [
        ({"shared": True}, {}, "LockBusyError"),
        ({"permits": 2}, {"permits": 2}, "LockBusyError"),
        ({"permits": 2}, {"permits": 3}, "PermitsMismatchError"),
    ],
)
def test_shared_locks_and_semaphores_admit_two_holders(driver, name, options, rejected_options, expected):
    scopes = [driver.hold_lock(name, **options) for _ in range(2)]
    assert driver.get_error("lock", name, wait=0, **rejected_options)["type"] == expected
    for scope in scopes:
        scope.finish()


def test_multi_lock_holds_each_name(driver, name):
    names = [f"{name}-a", f"{name}-b"]
    scope = driver.hold_lock(names, owner="tester")
    assert sorted(scope.lease["fencing_tokens"]) == names
    assert [lock["name"] for lock in driver.call("list_locks", name, page_size=1)] == names
    assert driver.call("watch_lock", names[1])["holders"][0]["owner"] == "tester"
    scope.finish()


def test_reentry_shares_the_parent_lease(driver, name):
    parent = driver.hold_lock(name)
    driver.hold_lock(name, parent=parent.id).finish()
    assert driver.get_error("lock", name, wait=0)["type"] == "LockBusyError"
    assert driver.get_error("lock", f"{name}-other", parent=parent.id)["type"] == "InvalidArgumentError"
    child = driver.hold_lock(name, parent=parent.id)
    assert child.lease["fencing_token"] == parent.lease["fencing_token"]
    parent.finish()
    assert child.wait_for("error")["type"] == "LeaseLostError"


def test_min_hold_outlasts_the_scope(driver, name):
    driver.hold_lock(name, min_hold=600).finish()
    assert driver.get_error("lock", name, wait=0)["type"] == "LockBusyError"


def test_lost_grant_with_min_hold_is_not_reported_as_busy(driver, sidecar, cleanup, name):
    proxy = Proxy(sidecar.address)
    client = cleanup.enter_context(Driver(driver.library, proxy.address))
    proxy.drop_count = 1
    assert client.get_error("lock", name, wait=0, min_hold=600)["type"] == "SidecarUnavailableError"
    assert driver.get_error("lock", name, wait=0)["type"] == "LockBusyError"


def test_waiter_reconnects_after_a_half_open_connection(drivers, serve_arguments, cleanup, name):
    holder = drivers["python"].hold_lock(name)
    sidecar = cleanup.enter_context(Sidecar(*serve_arguments, "--fairness-window", "0s"))
    proxy = Proxy(sidecar.address)
    clients = [cleanup.enter_context(Driver(library, proxy.address)) for library in LIBRARIES]
    waiters = []
    for index, client in enumerate(clients):
        waiters.append(client.start_call("lock", name))
        drivers["python"].wait_for_queue_length(name, index + 1)
    proxy.make_half_open()
    drivers["python"].wait_for_queue_length(name, 0)
    holder.finish()
    for waiter in waiters:
        waiter.send_command("finish")
    for waiter in waiters:
        waiter.wait_for("lease")


def test_force_release_stops_the_work(driver, name):
    scope = driver.hold_lock(name)
    driver.call("force_release", name, scope.lease["fencing_token"], reason="test")
    assert scope.wait_for("error")["type"] == "LeaseLostError"
    driver.hold_lock(name).finish()


def test_leader_campaigns_again_after_a_loss(driver, name):
    leader = driver.start_call("run_as_leader", name, owner="candidate")
    first_term = leader.wait_for("lease")["fencing_token"]
    driver.call("force_release", name, first_term)
    assert int(leader.wait_for("lease")["fencing_token"]) > int(first_term)
    leader.finish()
    driver.hold_lock(name, wait=0).finish()


def test_frozen_sidecar_stops_the_work_before_the_next_grant(drivers, serve_arguments, cleanup, name):
    sidecar = cleanup.enter_context(Sidecar(*serve_arguments, "--session-timeout", "10s"))
    holders = [cleanup.enter_context(Driver(library, sidecar.address)) for library in LIBRARIES]
    scopes = [holder.hold_lock(name, shared=True) for holder in holders]
    sidecar.pause(cleanup)
    successor = drivers["python"].start_call("lock", name)
    # This lock is free again after the holders' ttl of 5 s, which is long before their session expires.
    drivers["python"].hold_lock(f"{name}-ttl", min_hold=5).finish()
    drivers["python"].hold_lock(f"{name}-ttl").finish()
    assert [scope.is_work_stopped for scope in scopes] == [True] * len(scopes)
    for scope in scopes:
        error = scope.wait_for("error")
        assert (error["type"], "no renewal" in error["message"]) == ("LeaseLostError", True)
    successor.wait_for("lease")
    successor.finish()


def test_renewals_extend_the_lease_until_max_hold(serve_arguments, cleanup, name):
    sidecar = cleanup.enter_context(Sidecar(*serve_arguments, "--session-timeout", "16s"))
    holders = [cleanup.enter_context(Driver(library, sidecar.address)) for library in LIBRARIES]
    for scope in [holder.hold_lock(name, shared=True, max_hold=9) for holder in holders]:
        error = scope.wait_for("error")
        assert (error["type"], "max_hold" in error["message"]) == ("LeaseLostError", True), error


def test_restart_ends_leases_and_the_client_reconnects(driver, serve_arguments, cleanup, name, tmp_path):
    sidecar = cleanup.enter_context(Sidecar(*serve_arguments, listen=f"unix:{tmp_path}/socket"))
    client = cleanup.enter_context(Driver(driver.library, sidecar.address, max_attempts=40))
    driver.call("set_stock", name, 5)
    scope = client.hold_lock(name)
    sidecar.process.kill()
    sidecar.process.wait()
    assert scope.wait_for("error")["type"] == "LeaseLostError"
    sale, leader = (
        client.start_call("decr_stock", name, 1),
        client.start_call("run_as_leader", f"{name}-leader"),
    )
    sidecar.start()
    assert sale.wait_for("result")["remaining"] == 4
    leader.wait_for("lease")
    leader.finish()


def test_interrupted_reentry_does_not_keep_the_lock(driver, sidecar, cleanup, name):
    proxy = Proxy(sidecar.address)
    client = cleanup.enter_context(Driver(driver.library, proxy.address, max_attempts=1))
    parent = client.hold_lock(name)
    proxy.drop_count = 1
    client.get_error("lock", name, parent=parent.id)
    # A lease with the default ttl would keep the lock for 15 s.
    driver.hold_lock(name, wait=7).finish()


def test_reentry_has_the_token_of_its_own_lock(driver, name):
    first, second = f"{name}-a", f"{name}-b"
    parent = driver.hold_lock([first, second])
    tokens = parent.lease["fencing_tokens"]
    child = driver.hold_lock(second, parent=parent.id)
    assert child.lease["fencing_tokens"] == {second: tokens[second]}
    assert child.lease["fencing_token"] == tokens[second]
    child.finish()
    parent.finish()
