//! Both sides of the [catalog lease](crate::lock::catalog): a seller's entry, and an entry's intents.
//!
//! A catalog entry acquires at its first listing of the intents, and is contended once an intent may be newer
//! than its node. An entry with intents acquires once no seller node is older than they are.

use super::components::Engine;
use crate::{
    lock::{
        catalog::{build_directory_name, format_intent_suffix},
        errors,
        output::Output,
        request::{LockEvent, LockRequest},
        state::{
            entry::EntryKind,
            ids::{EntryId, split_node_path},
            in_flight::{ReadPurpose, SentRequest},
            lock_node::{LockNode, NodeState},
            request_queue::CatalogRead,
            watch_registry::WatchTarget,
        },
    },
    model::{Mode, RequestError},
    zookeeper::{Query, ReadResult, Request},
};

impl Engine {
    /// Intents don't depend on this sidecar's `--lock-caching`, since another sidecar's value may differ.
    pub(super) fn build_catalog_nodes(&self, request: &LockRequest, kind: EntryKind) -> Vec<LockNode> {
        if kind == EntryKind::Catalog {
            return vec![LockNode::with_suffix(self.sellers_path.clone(), "".into())];
        }
        let names = request.names.iter().filter(|_| request.mode != Mode::Shared);
        let item_ids = names.filter_map(|name| self.namespace.find_catalog_item(name));
        item_ids
            .map(|id| LockNode::with_suffix(self.intents_path.clone(), format_intent_suffix(id).into()))
            .collect()
    }

    pub(super) fn register_catalog_nodes(&mut self, id: EntryId) {
        let entry = &self.entries[id];
        for node in entry.catalog_nodes() {
            let is_known = self.locks.get(&node.lock).is_some();
            self.locks.add_catalog_node(&node.lock, &build_directory_name(split_node_path(&node.lock).1));
            if entry.kind() != EntryKind::Catalog {
                self.sellers.insert_entry(id);
            } else if !is_known {
                // In a fleet another seller has usually created it, so this saves the first sale a round trip.
                self.locks.set_parent_exists(&node.lock, true);
            }
        }
    }

    pub(super) fn unregister_catalog_entry(&mut self, id: EntryId) {
        self.sellers.remove_entry(id);
        if self.entries[id].kind() == EntryKind::Catalog {
            self.intents.remove_entry(id);
            if !self.intents.has_entries() {
                self.watches.cancel(Query::Children(self.intents_path.to_string()));
            }
        }
    }

    /// Queues the listing that must follow the create of the entry's catalog nodes.
    pub(super) fn queue_catalog_listing(&mut self, id: EntryId) {
        let entry = &self.entries[id];
        if entry.kind() == EntryKind::Catalog {
            self.requests.push_catalog_read(CatalogRead::Intents);
        } else if !entry.catalog_nodes().is_empty() {
            self.requests.push_catalog_read(CatalogRead::Sellers);
        }
    }

    /// Returns the reads that share the batch's `multiRead`.
    pub(super) fn send_catalog_reads(&mut self) -> Vec<(Query, ReadPurpose)> {
        let mut reads = Vec::new();
        for read in self.requests.take_catalog_reads() {
            match read {
                CatalogRead::Intents if self.intents.has_entries() => {
                    let query = Query::Children(self.intents_path.to_string());
                    if self.watches.contains(&query) {
                        reads.push((query, ReadPurpose::Intents));
                    } else {
                        self.send_watch(query, WatchTarget::Intents);
                    }
                }
                CatalogRead::Sellers if self.sellers.has_entries() => {
                    reads.push((Query::Children(self.sellers_path.to_string()), ReadPurpose::Sellers));
                }
                CatalogRead::OwnSellers => {
                    for id in self.intents.list_entries() {
                        if let Some(path) = self.entries[id].catalog_nodes()[0].path.clone() {
                            self.send_watch(Query::Data(path), WatchTarget::Seller);
                        }
                    }
                }
                CatalogRead::OlderSellers => self.send_older_seller_reads(),
                CatalogRead::Intents | CatalogRead::Sellers => {}
            }
        }
        reads
    }

    pub(super) fn handle_intent_listing(&mut self, result: ReadResult) {
        let mut entries = self.intents.list_entries();
        if entries.is_empty() {
            return;
        }
        entries.retain(|&id| self.entries[id].is_created());
        let children = match result {
            _ if self.is_caching != Some(true) => {
                let error =
                    RequestError::invalid("--lock-caching", "allows no catalog lease under this root");
                return entries.into_iter().for_each(|id| self.reject_entry_waiters(id, &error));
            }
            ReadResult::Denied => {
                let error = errors::access_denied(&self.intents_path, "getChildren is not permitted");
                for id in entries {
                    self.notify_catalog_contention(id);
                    self.reject_entry_waiters(id, &error);
                }
                return;
            }
            ReadResult::Children(children) => children,
            _ => Vec::new(),
        };
        let excluded_items = self.intents.handle_listing(children);
        for id in entries {
            let entry = &mut self.entries[id];
            let callers = entry.waiters().iter().chain(entry.holders());
            self.outputs.extend(
                callers.map(|&caller| Output::Event(caller, LockEvent::Excluded(excluded_items.clone()))),
            );
            entry.set_catalog_state(NodeState::Acquired);
            if self.intents.has_newer_intent(id) {
                self.notify_catalog_contention(id);
            }
            self.advance_entry(id);
        }
        self.requests.push_catalog_read(CatalogRead::OwnSellers);
    }

    fn notify_catalog_contention(&mut self, id: EntryId) {
        let entry = &mut self.entries[id];
        if !entry.is_contended() {
            entry.mark_contended();
            self.outputs
                .extend(entry.holders().iter().map(|&caller| Output::Event(caller, LockEvent::Contended)));
        }
    }

    pub(super) fn handle_seller_listing(&mut self, result: ReadResult) {
        let mut entries = self.sellers.list_entries();
        entries.retain(|&id| self.entries[id].is_created());
        let children = match result {
            ReadResult::Denied => {
                let error = errors::access_denied(&self.sellers_path, "getChildren is not permitted");
                return entries.into_iter().for_each(|id| self.reject_entry_waiters(id, &error));
            }
            ReadResult::Children(children) => children,
            _ => Vec::new(),
        };
        let listed_zxid = entries.iter().filter_map(|&id| self.entries[id].get_zxid()).max().unwrap_or(0);
        let paths = children.iter().map(|child| format!("{}/{child}", self.sellers_path));
        self.sellers.handle_listing(paths, listed_zxid);
        entries.into_iter().for_each(|id| self.entries[id].set_catalog_state(NodeState::Deferred));
        self.advance_intents();
    }

    pub(super) fn handle_seller_reads(&mut self, paths: &[String], results: Vec<ReadResult>) {
        for (path, result) in paths.iter().zip(results) {
            match result {
                ReadResult::Node(node) => self.sellers.mark_read(path, Some(node.created_zxid)),
                ReadResult::Missing => self.sellers.remove_seller(path),
                _ => self.sellers.mark_read(path, None),
            }
        }
        self.advance_intents();
    }

    pub(super) fn handle_watched_seller_missing(&mut self, path: &str) {
        self.requests.push_catalog_read(CatalogRead::Sellers);
        for id in self.intents.list_entries() {
            if self.entries[id].catalog_nodes()[0].path.as_deref() == Some(path) {
                self.replace_entry(id);
            }
        }
    }

    /// The entries that have listed the sellers and still wait for one, with the zxid of their intents.
    fn list_entries_behind_sellers(&self) -> Vec<(EntryId, i64)> {
        let entries = self.sellers.list_entries().into_iter().map(|id| (id, &self.entries[id]));
        entries
            .filter(|(_, entry)| entry.catalog_nodes()[0].state == NodeState::Deferred)
            .filter_map(|(id, entry)| Some((id, entry.get_zxid()?)))
            .collect()
    }

    /// A seller with an intent's own zxid was created in the same `multi`, so its listing has the intent.
    fn advance_intents(&mut self) {
        let min_seller_zxid = self.sellers.find_oldest().map_or(i64::MAX, |(_, zxid)| zxid);
        for (id, zxid) in self.list_entries_behind_sellers() {
            if zxid > min_seller_zxid {
                self.requests.push_catalog_read(CatalogRead::OlderSellers);
                continue;
            }
            self.sellers.remove_entry(id);
            let entry = &mut self.entries[id];
            entry.set_catalog_state(NodeState::Acquired);
            // The publish that notifies a semaphore's next waiter has found no holder if it is already past.
            let has_waited = entry.get_sent_at() < Some(self.in_flight.batch_sent_at());
            if entry.is_semaphore() && entry.is_acquired() && has_waited {
                self.queue_publish(id);
            }
            self.advance_entry(id);
        }
    }

    fn send_older_seller_reads(&mut self) {
        let Some(max_zxid) = self.list_entries_behind_sellers().into_iter().map(|(_, zxid)| zxid).max()
        else {
            return;
        };
        let paths = self.sellers.list_unread(max_zxid);
        if !paths.is_empty() {
            let queries = paths.iter().cloned().map(Query::Data).collect();
            self.send_request(Request::Read(queries), SentRequest::SellerReads(paths));
        } else if let Some((path, _)) = self.sellers.find_oldest() {
            self.send_watch(Query::Data(path.into()), WatchTarget::Seller);
        }
    }
}
