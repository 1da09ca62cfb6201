//! Safety and liveness of the catalog lease. These checks share no code with the engine.

use std::collections::BTreeSet;

use lockusher::{lock::Renewal, model::Mode, zookeeper::Query};

use super::{
    Coverage,
    callers::{Caller, State},
    plan::{CallerSpec, INTENTS_PATH, LockSet, NAMES, SELLERS_PATH},
    tree::Child,
    world::World,
};

impl World<'_> {
    /// The locks that a catalog lease can cover, with their item ids.
    fn iter_items(&self) -> impl Iterator<Item = (usize, &'static str)> {
        let locks = NAMES.iter().enumerate().skip(self.plan.is_mapped.into());
        locks.filter_map(|(lock, name)| Some((lock, name.strip_prefix("stock:")?)))
    }

    /// Whether the caller posts an intent. The mapped item has its default path, so it counts too.
    fn excludes_sales(&self, spec: &CallerSpec) -> bool {
        spec.mode != Mode::Shared && spec.locks.iter().any(|lock| NAMES[lock].starts_with("stock:"))
    }

    fn find_seller_node(&self, caller: &Caller) -> Option<&Child> {
        self.tree.children(SELLERS_PATH).iter().find(|seller| Some(seller.created_zxid) == caller.zxid())
    }

    pub fn handle_excluded_items(&mut self, id: usize, item_ids: &BTreeSet<String>) {
        let mut excluded = LockSet::default();
        self.iter_items()
            .filter(|(_, item_id)| item_ids.contains(*item_id))
            .for_each(|(lock, _)| excluded.insert(lock));
        let previous = self.callers[id].excluded.replace(excluded).unwrap_or_default();
        self.record_coverage_if(!item_ids.is_empty(), Coverage::ItemExcluded);
        self.record_coverage_if(previous.without(excluded).iter().count() > 0, Coverage::ExclusionEnded);
        self.update_covered_items(id);
    }

    /// Call this after any grant, and after a change of the excluded items.
    pub fn update_covered_items(&mut self, id: usize) {
        let caller = &self.callers[id];
        if caller.spec.renewal == Renewal::Catalog && caller.was_granted {
            let excluded = caller.excluded.expect("the excluded items precede the grant");
            let mut covered = caller.covered;
            self.iter_items()
                .filter(|&(lock, _)| !excluded.intersects(LockSet::one(lock)))
                .for_each(|(lock, _)| covered.insert(lock));
            self.callers[id].covered = covered;
        }
        self.check_catalog_leases();
    }

    /// No sale is permitted under an exclusive or semaphore lease on its item.
    pub fn check_catalog_leases(&mut self) {
        self.sessions.iter_mut().for_each(|session| session.apply_reported_activity(self.now));
        let valid_callers =
            || self.callers.iter().enumerate().filter(|(_, caller)| caller.is_valid(self.now));
        let sellers = valid_callers().filter(|(_, caller)| caller.spec.renewal == Renewal::Catalog);
        for (id, seller) in sellers.filter(|_| !self.was_seller_deleted) {
            let node = self.find_seller_node(seller);
            let session = &self.sessions[node.expect("validity: a catalog lease has no seller node").session];
            let valid_until = seller.lease.as_ref().map(|lease| lease.valid_until);
            assert!(
                session.expires_at >= valid_until,
                "session liveness: caller {id}'s lease may outlive its session"
            );
            let covered = seller.covered.without(self.externally_modified);
            // A foreign client posts no intent, so its lock needs a rule.
            for (other, holder) in valid_callers().filter(|(_, caller)| caller.spec.sidecar.is_some()) {
                assert!(
                    holder.spec.mode == Mode::Shared || !holder.spec.locks.intersects(covered),
                    "exclusion: caller {id} may sell an item that caller {other} has locked"
                );
            }
        }
    }

    /// A quiescent seller has seen every intent, and the deletion of its own node.
    pub fn check_quiescent_catalog_lease(&self, id: usize) {
        let (caller, intents) = (&self.callers[id], self.tree.children(INTENTS_PATH));
        let node =
            self.find_seller_node(caller).expect("loss: a seller was not notified of its node's deletion");
        let is_awaited = intents.iter().any(|intent| intent.created_zxid > node.created_zxid);
        assert!(
            caller.is_contended || !is_awaited,
            "progress: caller {id}'s catalog lease did not receive Contended"
        );
        for (lock, item_id) in self.iter_items() {
            let has_intent = intents.iter().any(|intent| intent.name.contains(&format!("-{item_id}%-")));
            let is_excluded = caller.excluded.is_some_and(|excluded| excluded.intersects(LockSet::one(lock)));
            assert_eq!(is_excluded, has_intent, "caller {id}'s exclusion of item {item_id}");
        }
    }

    /// Whether the waiter's sidecar has an intent that is newer than a seller node.
    pub fn is_behind_seller(&self, id: usize, sidecar: usize) -> bool {
        let session = self.sidecars[sidecar].connection.session;
        let oldest_zxid =
            self.tree.children(SELLERS_PATH).first().map_or(i64::MAX, |seller| seller.created_zxid);
        let mut intents = self.tree.children(INTENTS_PATH).iter();
        self.excludes_sales(&self.callers[id].spec)
            && intents.any(|intent| Some(intent.session) == session && intent.created_zxid > oldest_zxid)
    }

    /// Whether the caller conflicts with sales, and a catalog lease has been requested.
    pub fn has_overlapped_catalog_lease(&self, id: usize) -> bool {
        let is_seller =
            |other: &Caller| other.spec.renewal == Renewal::Catalog && other.state != State::NotStarted;
        self.excludes_sales(&self.callers[id].spec) && self.callers.iter().any(is_seller)
    }

    pub fn has_caller(&self, sidecar: usize, predicate: impl Fn(&CallerSpec) -> bool) -> bool {
        let mut started = self.callers.iter().filter(|caller| caller.state != State::NotStarted);
        started.any(|caller| caller.spec.sidecar == Some(sidecar) && predicate(&caller.spec))
    }

    /// Sellers list each other only to recover a node.
    pub fn check_reads_are_needed(&self, sidecar: usize, queries: &[Query]) {
        let lists_sellers = queries.iter().any(|query| query.path() == SELLERS_PATH);
        assert!(
            !lists_sellers
                || !self.plan.faults.is_empty()
                || self.has_caller(sidecar, |spec| self.excludes_sales(spec)),
            "herd effect: sidecar {sidecar} lists the sellers"
        );
    }
}
