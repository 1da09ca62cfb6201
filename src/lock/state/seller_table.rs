//! The sellers in the last listing, and the entries whose intents wait for the older ones.

use std::collections::{BTreeMap, BTreeSet};

use super::ids::EntryId;

#[derive(Clone, Copy)]
struct Seller {
    /// A lower bound on the `czxid` of the seller's node.
    min_zxid: i64,
    /// Whether the node has been read, so that the bound can't be improved.
    is_read: bool,
}

#[derive(Default)]
pub struct SellerTable {
    /// By path.
    sellers: BTreeMap<String, Seller>,
    /// A zxid that the last listing is known to include. A seller that it lacks is newer.
    listed_zxid: i64,
    waiting_entries: BTreeSet<EntryId>,
}

impl SellerTable {
    pub fn insert_entry(&mut self, id: EntryId) {
        self.waiting_entries.insert(id);
    }

    pub fn remove_entry(&mut self, id: EntryId) {
        self.waiting_entries.remove(&id);
    }

    pub fn list_entries(&self) -> Vec<EntryId> {
        self.waiting_entries.iter().copied().collect()
    }

    pub fn has_entries(&self) -> bool {
        !self.waiting_entries.is_empty()
    }

    /// `listed_zxid` is the zxid of a write that precedes the listing.
    pub fn handle_listing(&mut self, paths: impl Iterator<Item = String>, listed_zxid: i64) {
        let new_seller = Seller { min_zxid: self.listed_zxid, is_read: false };
        let sellers = paths.map(|path| {
            let seller = self.sellers.get(&path).copied().unwrap_or(new_seller);
            (path, seller)
        });
        self.sellers = sellers.collect();
        self.listed_zxid = self.listed_zxid.max(listed_zxid);
    }

    /// `zxid` is `None` if the node's ACL denies the read.
    pub fn mark_read(&mut self, path: &str, zxid: Option<i64>) {
        if let Some(seller) = self.sellers.get_mut(path) {
            *seller = Seller { min_zxid: zxid.unwrap_or(seller.min_zxid), is_read: true };
        }
    }

    pub fn remove_seller(&mut self, path: &str) {
        self.sellers.remove(path);
    }

    /// The path of the seller that may be the oldest, and a lower bound on the `czxid` of every seller.
    pub fn find_oldest(&self) -> Option<(&str, i64)> {
        self.sellers
            .iter()
            .map(|(path, seller)| (path.as_str(), seller.min_zxid))
            .min_by_key(|&(_, zxid)| zxid)
    }

    /// The sellers that must be read to decide whether they are older than `zxid`.
    pub fn list_unread(&self, zxid: i64) -> Vec<String> {
        let unread = self.sellers.iter().filter(|(_, seller)| !seller.is_read && seller.min_zxid < zxid);
        unread.map(|(path, _)| path.clone()).collect()
    }
}
