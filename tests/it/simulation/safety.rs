//! Safety properties, checked against the callers' events and the ZooKeeper model. These checks share no
//! code with the engine.

use std::time::Duration;

use lockusher::{
    lock::{Renewal, data::MAX_CALLERS_PER_ENTRY},
    model::{Lease, Mode, Reason, RequestError},
    zookeeper::Query,
};

use super::{
    Coverage,
    callers::{Caller, State},
    ensemble::CreatedNode,
    liveness::Phase,
    plan::{INTENTS_PATH, LockSet, PATHS, SELLERS_PATH, TIMEOUT},
    tree::{SessionId, split},
    world::World,
};

pub fn is_conflict(first: Mode, second: Mode) -> bool {
    match (first, second) {
        (Mode::Shared, Mode::Shared) => false,
        (Mode::Semaphore(first), Mode::Semaphore(second)) => first != second,
        _ => true,
    }
}

pub fn parse_mode(znode: &str) -> Mode {
    match &znode.as_bytes()[39..] {
        [b'-', b's', ..] => Mode::Shared,
        [b'-', b'o', b'f', digit, ..] => Mode::Semaphore(u32::from(digit - b'0').try_into().unwrap()),
        _ => Mode::Exclusive,
    }
}

/// Whether the node's sequence number is at least two billion.
pub fn is_sequence_exhausted(znode: &str) -> bool {
    znode.as_bytes()[znode.len() - 10] == b'2'
}

impl World<'_> {
    /// The caller that was granted from the queue: this one, or the root of its parent leases.
    pub fn find_root_caller(&self, id: usize) -> usize {
        self.callers[id].parent.map_or(id, |parent| self.find_root_caller(parent))
    }

    /// The callers that have a different root, and share a lock with this caller.
    pub fn iter_contenders(&self, id: usize) -> impl Iterator<Item = (usize, &Caller)> {
        let (locks, root) = (self.callers[id].spec.locks, self.find_root_caller(id));
        let callers = self.callers.iter().enumerate();
        callers.filter(move |&(other, caller)| {
            caller.spec.locks.intersects(locks) && self.find_root_caller(other) != root
        })
    }

    fn find_created_node(&self, caller: &Caller) -> &CreatedNode {
        let is_callers_node = |created_node: &&CreatedNode| match &caller.znode {
            Some(znode) => znode.ends_with(&*created_node.name),
            None => {
                caller.zxid() == Some(created_node.zxid)
                    && caller.spec.locks.intersects(LockSet::one(created_node.lock))
            }
        };
        // The permits of one multi share a zxid, and their tokens count up in the order of their nodes.
        let index = if is_permit(caller) { get_token_offset(caller) } else { 0 };
        self.created_nodes
            .iter()
            .filter(is_callers_node)
            .nth(index)
            .expect("fencing: a token is no znode's zxid")
    }

    pub fn check_grant(&mut self, id: usize) {
        self.check_lease(id);
        let caller = &self.callers[id];
        let token = |caller: &Caller| caller.lease.as_ref().map(|lease| lease.token);
        if let Some(parent) = caller.parent {
            assert_eq!(token(caller), token(&self.callers[parent]), "fencing: re-entry {id} has a new token");
            return self.record_coverage(Coverage::ReentrantGrant);
        }
        let created_node = self.find_created_node(caller);
        let queued_at = created_node.at.max(caller.requested_at);
        let (mut follows_foreign_holder, mut follows_same_entry) = (false, false);
        for (other, earlier) in
            self.iter_contenders(id).filter(|(_, other)| other.was_granted && other.parent.is_none())
        {
            follows_foreign_holder |= earlier.lease.is_none() && caller.lease.is_some();
            follows_same_entry |=
                caller.lease.is_some() && !is_permit(caller) && earlier.zxid() == caller.zxid();
            if let (Some(own), Some(earlier_token), Mode::Exclusive) =
                (token(caller), token(earlier), caller.spec.mode)
            {
                // An entry whose deletion is still undetected issues stale tokens, which a resource rejects.
                let is_fenced = !self.has_znodes(caller, caller.spec.locks) && own != earlier_token;
                assert!(
                    own > earlier_token || is_fenced,
                    "fencing: caller {id} has {own}, after {other} had {earlier_token}"
                );
            }
            if is_conflict(caller.spec.mode, earlier.spec.mode) && !self.plan.can_reorder_queue() {
                let is_local = caller.spec.sidecar.is_some() && caller.spec.sidecar == earlier.spec.sidecar;
                let latest =
                    if is_local { caller.requested_at } else { queued_at + self.plan.fairness_window };
                assert!(earlier.requested_at <= latest, "fairness: caller {other} was granted before {id}");
            }
        }
        // A holder with deferred release whose `Release` responded just before this request.
        let predecessor = self.iter_contenders(id).map(|(_, other)| other).find(|other| {
            let is_recent = |at| (at..at + Duration::from_millis(1)).contains(&caller.requested_at);
            other.released_at.is_some_and(is_recent)
                && other.parent.is_none()
                && other.spec.mode == Mode::Exclusive
                && self.find_created_node(other).name.contains("-deferred-")
        });
        let expired_at = caller.spec.sidecar.and_then(|sidecar| self.sidecars[sidecar].expired_at);
        for (is_covered, coverage) in [
            (follows_foreign_holder, Coverage::GrantAfterForeignHolder),
            (follows_same_entry, Coverage::SeveralGrantsFromEntry),
            (
                predecessor.is_some_and(|other| other.zxid() == caller.zxid()),
                Coverage::GrantFromRetainedEntry,
            ),
            (
                caller.spec.wait == Some(Duration::ZERO)
                    && predecessor.is_some_and(|other| other.spec.sidecar != caller.spec.sidecar),
                Coverage::TryOnceAfterDeferredRelease,
            ),
            (self.has_overlapped_catalog_lease(id), Coverage::GrantAfterSeller),
            (created_node.is_outcome_unknown, Coverage::GrantFromRecoveredEntry),
            (
                created_node.is_outcome_unknown && is_permit(caller) && get_token_offset(caller) > 0,
                Coverage::GrantFromRecoveredPermitBatch,
            ),
            (expired_at > Some(caller.requested_at), Coverage::GrantAfterExpiry),
            (caller.spec.locks.iter().count() > 1, Coverage::SeveralLocksGranted),
        ] {
            self.record_coverage_if(is_covered, coverage);
        }
    }

    pub fn check_renewal(&self, id: usize, lease: &Lease) {
        let caller = &self.callers[id];
        let old = caller.lease.as_ref().unwrap();
        assert!(self.now < old.valid_until, "validity: caller {id}'s lease is renewed after its expiry");
        assert!(lease.valid_until >= old.valid_until, "validity: caller {id}'s lease is shortened");
        assert_eq!((lease.id, lease.token), (old.id, old.token));
        assert!(!caller.must_be_revoked, "force-release: caller {id}'s lease is renewed");
    }

    /// Checks a lease at its grant or renewal.
    pub fn check_lease(&mut self, id: usize) {
        let locks = self.callers[id].spec.locks.without(self.externally_modified);
        let mode = self.callers[self.find_root_caller(id)].spec.mode;
        let mut other_holders = Vec::new();
        for (other, _) in self
            .iter_contenders(id)
            .filter(|(_, other)| other.is_valid(self.now) && other.spec.locks.intersects(locks))
        {
            let root = self.find_root_caller(other);
            assert!(
                !is_conflict(mode, self.callers[root].spec.mode),
                "exclusion: callers {id} and {other} both hold the lock"
            );
            other_holders.extend((!other_holders.contains(&root)).then_some(root));
        }
        if let Mode::Semaphore(permits) = mode {
            assert!(
                other_holders.len() < permits.get() as usize,
                "permits: caller {id} exceeds permits together with {other_holders:?}"
            );
            self.record_coverage_if(
                permits.get() > 1 && other_holders.len() + 1 == permits.get() as usize,
                Coverage::AllPermitsTaken,
            );
        }
        self.record_coverage_if(
            mode == Mode::Shared && !other_holders.is_empty(),
            Coverage::ConcurrentSharedHolders,
        );

        let caller = &self.callers[id];
        let Some(&Lease { valid_until, .. }) = caller.lease.as_ref() else { return };
        assert!(valid_until <= self.now + TIMEOUT / 2, "validity: caller {id}'s ttl is too long");
        assert!(self.has_znodes(caller, locks), "validity: caller {id} holds without a znode");
        let session = self.find_created_node(caller).session;
        self.sessions[session].apply_reported_activity(self.now);
        let is_covered = self.sessions[session].expires_at >= Some(valid_until);
        assert!(is_covered, "session liveness: caller {id}'s lease may outlive session {session}");
    }

    pub fn has_znodes(&self, caller: &Caller, locks: LockSet) -> bool {
        let has_znode = |lock: usize| {
            self.tree.children(PATHS[lock]).iter().any(|child| {
                Some(child.created_zxid) == caller.zxid()
                    && (!is_permit(caller) || child.name == self.find_created_node(caller).name)
            })
        };
        locks.iter().all(has_znode)
    }

    pub fn check_leases_have_znodes(&self) {
        for (id, caller) in self.callers.iter().enumerate() {
            if caller.lease.is_some() && caller.is_valid(self.now) {
                let locks = caller.spec.locks.without(self.externally_modified);
                assert!(
                    self.has_znodes(caller, locks),
                    "validity: caller {id}'s znode was deleted while its lease was valid"
                );
            }
        }
    }

    /// A rejection or a loss must have a cause, and a loss must be reported before the lease expires.
    pub fn check_error(&mut self, id: usize, error: &RequestError) {
        let caller = &self.callers[id];
        let sidecar = &self.sidecars[caller.spec.sidecar.unwrap()];
        if let Some(lease) = caller.lease.as_ref().filter(|_| caller.is_subscribed()) {
            let was_paused = sidecar.paused_until > lease.issued_at;
            assert!(
                self.now < lease.valid_until || was_paused,
                "loss: caller {id} was notified after its lease expired"
            );
        }
        assert!(self.phase == Phase::FaultInjection, "progress: a try-once on a free lock gets {error:?}");
        let has_faults = !self.plan.faults.is_empty();
        let (has_cause, coverage) = match error.reason {
            Reason::LockBusy => {
                // A reentrant lease keeps all the locks of its parent, including those that it does not name.
                let has_contender = self.callers.iter().enumerate().any(|(other_id, other)| {
                    let root = self.find_root_caller(other_id);
                    root != self.find_root_caller(id)
                        && self.callers[root].spec.locks.intersects(caller.spec.locks)
                        && self.may_block(other, caller)
                });
                let is_behind_seller = has_faults && self.has_overlapped_catalog_lease(id);
                (
                    (has_contender || is_behind_seller)
                        && caller.spec.wait.is_some_and(|wait| self.now >= caller.requested_at + wait),
                    Coverage::Busy,
                )
            }
            Reason::PermitsMismatch => {
                let has_other_permits = |mode| matches!(mode, Mode::Semaphore(_)) && mode != caller.spec.mode;
                (
                    self.iter_contenders(id).any(|(_, other)| has_other_permits(other.spec.mode)),
                    Coverage::PermitsMismatch,
                )
            }
            Reason::ZookeeperUnavailable => {
                let is_early = caller.requested_at < self.start + TIMEOUT / 50;
                (has_faults || is_early || self.plan.initial_sequence > 0, Coverage::Unavailable)
            }
            Reason::LeaseLost if !caller.is_subscribed() => return,
            Reason::LeaseLost if caller.has_reached_max_hold => (true, Coverage::MaxHoldReached),
            Reason::LeaseLost => (
                has_faults,
                if caller.is_force_released { Coverage::ForceReleased } else { Coverage::HoldLost },
            ),
            Reason::InvalidArgument if caller.spec.renewal == Renewal::Catalog && !sidecar.is_caching => {
                return;
            }
            Reason::ShuttingDown if sidecar.is_draining => return,
            _ => panic!("caller {id} gets {error:?}"),
        };
        assert!(has_cause, "caller {id} gets {error:?} without a cause");
        self.record_coverage(coverage);
    }

    /// Without a fault, a request is not busy because of a lease whose `Release` responded before it started, or
    /// of a cached lease under lock caching.
    fn may_block(&self, other: &Caller, waiter: &Caller) -> bool {
        let is_released = other.released_at.is_some_and(|at| at < waiter.requested_at);
        let is_yielding = other.spec.renewal == Renewal::Cached
            && other.parent.is_none()
            && other.was_granted
            && other.granted_at < waiter.requested_at
            && self.find_created_node(other).name.contains("-deferred-");
        let has_faults = !self.plan.faults.is_empty() || self.plan.initial_sequence > 0;
        other.state != State::NotStarted && (has_faults || !is_released && !is_yielding)
    }

    /// A sidecar watches only its own nodes and the nearest conflicting predecessor of each, or a holder with
    /// deferred release before cached leases. Only semaphore and cached entries watch a lock's children.
    pub fn check_watch_is_needed(&self, sidecar: usize, session: SessionId, query: &Query) {
        let is_needed = match query {
            Query::Children(path) if path == INTENTS_PATH => {
                self.has_caller(sidecar, |spec| spec.renewal == Renewal::Catalog)
            }
            Query::Data(path) if split(path).0 == SELLERS_PATH => {
                self.tree.child(path).is_none_or(|seller| seller.session == session)
                    || self.has_caller(sidecar, |spec| spec.mode != Mode::Shared)
            }
            Query::Children(path) => self.callers.iter().any(|Caller { spec, state, .. }| {
                (spec.sidecar == Some(sidecar) && *state != State::NotStarted)
                    && (spec.renewal == Renewal::Cached || matches!(spec.mode, Mode::Semaphore(_)))
                    && spec.locks.iter().any(|lock| PATHS[lock] == path)
            }),
            Query::Data(path) => {
                let Some(watched) = self.tree.child(path).filter(|child| child.session != session) else {
                    return;
                };
                let parent = split(path).0;
                let is_deferred_holder =
                    watched.name.contains("-deferred-") && parse_mode(&watched.name) == Mode::Exclusive;
                let is_nearest = |own: &CreatedNode| {
                    !self.tree.children(parent).iter().any(|other| {
                        (watched.created_zxid + 1..own.zxid).contains(&other.created_zxid)
                            && is_conflict(parse_mode(&other.name), parse_mode(&own.name))
                            && !(is_deferred_holder && other.name.contains("-shared-deferred-"))
                    })
                };
                let mut own = self.created_nodes.iter().filter(|created_node| {
                    created_node.session == session && PATHS[created_node.lock] == parent
                });
                self.plan.can_reorder_queue()
                    || own.any(|own| own.zxid > watched.created_zxid && is_nearest(own))
            }
        };
        assert!(is_needed, "herd effect: sidecar {sidecar} watches {query:?}");
    }
}

/// Whether the caller has a lease on a single semaphore.
fn is_permit(caller: &Caller) -> bool {
    caller.lease.as_ref().is_some_and(|lease| lease.names.len() == 1)
        && matches!(caller.spec.mode, Mode::Semaphore(_))
}

fn get_token_offset(caller: &Caller) -> usize {
    caller.lease.as_ref().map_or(0, |lease| lease.token as usize % MAX_CALLERS_PER_ENTRY)
}
