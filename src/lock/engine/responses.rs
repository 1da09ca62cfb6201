//! Matches each ZooKeeper response with its request, and retries requests that failed.

use super::components::Engine;
use crate::{
    lock::{
        data::decode_owner,
        errors,
        queue::{Contender, Sequence},
        state::{
            entry::EntryKind,
            ids::{EntryId, split_node_path},
            in_flight::{ReadPurpose, SentRequest},
            request_queue::CatalogRead,
            watch_registry::WatchTarget,
            write_batch::{Deletion, Mutation, NodeToDelete, OpTarget, SentMutation, WriteMode},
        },
    },
    zookeeper::{Query, ReadResult, Response, WriteError},
};

/// What is known about the effect of a failed request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FailureOutcome {
    NotApplied,
    Unknown,
}

impl Engine {
    pub(super) fn handle_response(&mut self, response: Response) {
        match (self.in_flight.pop_oldest(), response) {
            (SentRequest::Heartbeat { sent_at }, Response::Acknowledged) => {
                self.handle_heartbeat_response(sent_at);
            }
            (SentRequest::Write(mutations), Response::Written { paths, zxid }) => {
                let mut created_paths = paths.into_iter();
                for sent in mutations {
                    self.handle_mutation_applied(sent, &mut created_paths, zxid);
                }
            }
            (SentRequest::Write(mutations), Response::Rejected { index, code }) => {
                self.handle_multi_rejected(mutations, index, &code);
            }
            (SentRequest::Read(purposes), Response::Read(results)) => {
                for (purpose, result) in purposes.into_iter().zip(results) {
                    self.handle_read_result(purpose, result);
                }
            }
            (SentRequest::Watch(query, target), Response::Read(mut results)) => {
                self.handle_watch_response(&query, target, results.remove(0));
            }
            (SentRequest::RecoveryListing(id), Response::Read(listings)) => {
                self.handle_recovery_listings(id, listings);
            }
            (SentRequest::ZxidRead(id, paths), Response::Read(results)) => {
                self.handle_zxid_read(id, paths, &results[0]);
            }
            (SentRequest::SellerReads(paths), Response::Read(results)) => {
                self.handle_seller_reads(&paths, results)
            }
            (SentRequest::OrphanScan, Response::Ephemerals(paths)) => self.delete_orphaned_nodes(paths),
            (request, Response::Failed(error)) => {
                let outcome =
                    if error.is_definite() { FailureOutcome::NotApplied } else { FailureOutcome::Unknown };
                self.session.handle_request_failure(error, self.in_flight.batch_sent_at(), self.now);
                self.retry_request(request, outcome);
            }
            (request, _) => self.retry_request(request, FailureOutcome::Unknown),
        }
        if self.in_flight.is_empty() {
            self.reject_blocked_overdue_waiters();
        }
    }

    fn handle_mutation_applied(
        &mut self,
        SentMutation { mutation, targets }: SentMutation,
        created_paths: &mut impl Iterator<Item = String>,
        zxid: i64,
    ) {
        match mutation {
            Mutation::DeleteNodes(deletion) => {
                deletion.nodes.iter().for_each(|node| self.handle_node_deleted(node, deletion.kind));
                self.complete_deletion(&deletion);
            }
            Mutation::CreateNodes(id) => {
                let nodes = self.entries[id].nodes();
                let paths = Vec::from_iter(created_paths.take(self.entries[id].all_nodes().len()));
                // If the multi also created the parent, our node was its only child, so no listing is needed.
                let parent_creates = targets
                    .iter()
                    .filter(|target| target.is_parent_create && target.node_index < nodes.len());
                let listings = Vec::from_iter(parent_creates.map(|&OpTarget { node_index, .. }| {
                    (nodes[node_index].lock.clone(), split_node_path(&paths[node_index]).1.to_owned())
                }));
                self.handle_nodes_created(id, paths, zxid);
                for (lock, child) in listings {
                    self.handle_children_response(&lock, ReadResult::Children(vec![child]));
                }
            }
            Mutation::PublishHolders(id, tokens) => {
                if let Some(entry) = self.entries.get_mut(id) {
                    entry.mark_published(tokens);
                }
            }
            Mutation::DeleteParent(path) => self.handle_parent_deleted(&path),
        }
    }

    pub(super) fn handle_nodes_created(&mut self, id: EntryId, paths: Vec<String>, zxid: i64) {
        tracing::trace!(entry = ?id, ?paths, zxid, "created lock nodes");
        let mut is_ordered = true;
        for (node, path) in self.entries[id].nodes().iter().zip(&paths) {
            let sequence =
                Contender::parse(split_node_path(path).1).map_or(Sequence::Overflowed, |own| own.sequence);
            is_ordered &= matches!(sequence, Sequence::Number(_));
            self.locks.set_parent_exists(&node.lock, true);
            if sequence.is_exhausted() {
                tracing::debug!(lock = %node.lock, ?sequence, "the lock's sequence is exhausted");
                self.locks.mark_exhausted(&node.lock);
            }
        }
        for node in self.entries[id].catalog_nodes() {
            self.locks.set_parent_exists(&node.lock, true);
        }
        self.schedule_sweep();
        self.entries[id].mark_created(paths, zxid);
        self.queue_successor_creates(id);
        if is_ordered { self.advance_entry(id) } else { self.replace_entry(id) }
    }

    fn handle_node_deleted(&mut self, node: &NodeToDelete, kind: EntryKind) {
        self.path_budget.release(kind, node.reserved_bytes);
        self.locks.complete_delete(&node.lock, self.now);
        self.schedule_sweep();
    }

    fn complete_deletion(&mut self, deletion: &Deletion) {
        if let Some(caller) = deletion.releaser {
            self.send_pending_response(caller, None);
        }
    }

    /// No op was applied. `failed_index` is the index of the op that caused `error`.
    fn handle_multi_rejected(
        &mut self,
        mutations: Vec<SentMutation>,
        failed_index: usize,
        error: &WriteError,
    ) {
        tracing::trace!(failed_index, ?error, mutation_count = mutations.len(), "a multi was rejected");
        if mutations.len() > 1 {
            self.requests.set_write_mode(WriteMode::Isolated);
        }
        let mut first_op_index = 0;
        for SentMutation { mutation, targets } in mutations {
            match failed_index.checked_sub(first_op_index).and_then(|index| targets.get(index)) {
                Some(&target) => self.handle_mutation_error(mutation, target, error),
                None => self.retry_mutation(mutation),
            }
            first_op_index += targets.len();
        }
    }

    fn handle_mutation_error(&mut self, mutation: Mutation, target: OpTarget, error: &WriteError) {
        match (mutation, error) {
            (Mutation::DeleteNodes(mut deletion), WriteError::NoNode) => {
                let node = deletion.nodes.remove(target.node_index);
                self.handle_node_deleted(&node, deletion.kind);
                if deletion.nodes.is_empty() {
                    self.complete_deletion(&deletion);
                } else {
                    self.requests.push_deletion(deletion);
                }
            }
            (Mutation::DeleteNodes(deletion), _) => self.requests.push_denied_deletion(deletion),
            (Mutation::CreateNodes(id), _) => self.handle_create_error(id, target, error),
            (Mutation::PublishHolders(id, _), _) => self.handle_publish_error(id, target.node_index, error),
            (Mutation::DeleteParent(path), WriteError::NoNode) => self.handle_parent_deleted(&path),
            (Mutation::DeleteParent(path), _) => self.handle_parent_delete_error(&path),
        }
    }

    fn handle_create_error(&mut self, id: EntryId, target: OpTarget, error: &WriteError) {
        let lock = self.entries[id].all_nodes()[target.node_index].lock.clone();
        // ZooKeeper checks the ACL before it checks for existence, so a first denial of the parent's create
        // is retried on the assumption that the parent exists.
        if let WriteError::Denied(cause) = error
            && (!target.is_parent_create || self.locks.mark_parent_create_denied(&lock))
        {
            self.entries[id].mark_unsent();
            return self.reject_entry_waiters(id, &errors::access_denied(&lock, cause));
        }
        self.locks.set_parent_exists(&lock, target.is_parent_create && *error != WriteError::NoNode);
        self.retry_mutation(Mutation::CreateNodes(id));
    }

    /// The mutation must be idempotent, or known not to have been applied.
    pub(super) fn retry_mutation(&mut self, mutation: Mutation) {
        match mutation {
            Mutation::DeleteNodes(deletion) => self.requests.push_deletion(deletion),
            Mutation::CreateNodes(id) => {
                self.entries[id].mark_unsent();
                self.requests.push_create(id);
                self.advance_entry(id);
            }
            Mutation::PublishHolders(id, _) => self.queue_publish(id),
            Mutation::DeleteParent(path) => self.requests.push_parent_delete(path),
        }
    }

    fn handle_read_result(&mut self, purpose: ReadPurpose, result: ReadResult) {
        match purpose {
            ReadPurpose::Listing(lock) => self.handle_children_response(&lock, result),
            ReadPurpose::Intents => self.handle_intent_listing(result),
            ReadPurpose::Sellers => self.handle_seller_listing(result),
            ReadPurpose::Poll(id, lock) => {
                self.handle_own_node_read(id, &lock, result);
                self.schedule_poll(id);
            }
            ReadPurpose::Owner(callers) => {
                let owner =
                    if let ReadResult::Node(node) = result { Some(decode_owner(&node.data)) } else { None };
                callers.into_iter().for_each(|caller| self.send_pending_response(caller, owner.as_deref()));
            }
        }
    }

    fn handle_watch_response(&mut self, query: &Query, target: WatchTarget, result: ReadResult) {
        // `getData` and `getChildren` set no watch on a missing znode.
        if result == ReadResult::Missing && !matches!(target, WatchTarget::Intents) {
            self.watches.remove(query);
        }
        match target {
            WatchTarget::Children(lock) => self.handle_children_response(&lock, result),
            WatchTarget::Predecessor(lock) => self.handle_predecessor_read(lock, query.path(), &result),
            WatchTarget::Intents => self.handle_intent_listing(result),
            WatchTarget::Seller if result == ReadResult::Missing => {
                self.handle_watched_seller_missing(query.path())
            }
            WatchTarget::Seller => {}
            WatchTarget::OwnNode(id, lock) => self.handle_own_node_read(id, &lock, result),
        }
    }

    fn retry_request(&mut self, request: SentRequest, outcome: FailureOutcome) {
        tracing::debug!(?outcome, "a ZooKeeper request failed");
        if outcome == FailureOutcome::Unknown {
            self.mark_connection_suspended();
        }
        match request {
            SentRequest::Heartbeat { .. } => {}
            SentRequest::OrphanScan => self.requests.push_orphan_scan(),
            SentRequest::SellerReads(_) => self.requests.push_catalog_read(CatalogRead::OlderSellers),
            SentRequest::Write(mutations) => mutations.into_iter().for_each(|sent| match sent.mutation {
                Mutation::CreateNodes(id) if outcome == FailureOutcome::Unknown => {
                    self.requests.push_recovery_listing(id);
                }
                mutation => self.retry_mutation(mutation),
            }),
            SentRequest::Read(purposes) => purposes.into_iter().for_each(|purpose| match purpose {
                ReadPurpose::Listing(lock) => self.requests.push_listing(lock),
                ReadPurpose::Intents => self.requests.push_catalog_read(CatalogRead::Intents),
                ReadPurpose::Sellers => self.requests.push_catalog_read(CatalogRead::Sellers),
                ReadPurpose::Poll(id, _) => self.requests.push_poll(id),
                ReadPurpose::Owner(callers) => {
                    callers.into_iter().for_each(|caller| self.send_pending_response(caller, None))
                }
            }),
            SentRequest::Watch(query, target) => {
                self.watches.remove(&query);
                self.refresh_watch_target(target);
            }
            SentRequest::RecoveryListing(id) | SentRequest::ZxidRead(id, _) => {
                self.requests.push_recovery_listing(id);
            }
        }
    }
}
