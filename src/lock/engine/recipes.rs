//! Detects clients whose recipe ignores our lock nodes, and which therefore acquire a lock that we hold.

use std::sync::Once;

use super::components::Engine;
use crate::{
    lock::{
        queue::{Contender, Queue, is_conflict},
        state::ids::{EntryId, LockPath},
    },
    model::{LockName, Reason, RequestError, recipe::Recipe},
};

static KAZOO_WARNING: Once = Once::new();

impl Engine {
    /// If `queue` has a node of an incompatible recipe, rejects our waiters and revokes conflicting leases.
    /// The node's index is irrelevant, since its client does not wait for our nodes.
    pub(super) fn reject_incompatible_recipes(&mut self, path: &LockPath, queue: &Queue<'_>) {
        let name = self.locks[path].name.clone();
        let incompatible = self.find_incompatible_nodes(&name, queue);
        let Some(&(first_node, first_recipe)) = incompatible.first() else { return };
        let error = build_recipe_error(&name, first_node.name, first_recipe);
        for id in self.list_created_entries(path) {
            let entry = &mut self.entries[id];
            // A request that joined this entry could be granted without another `getChildren`.
            entry.close();
            if let Some(&(node, recipe)) =
                incompatible.iter().find(|(node, _)| is_conflict(entry.mode(), node.mode()))
            {
                self.revoke_entry_leases(id, &build_recipe_error(&name, node.name, recipe));
            }
            self.reject_entry_waiters(id, &error);
        }
    }

    fn find_incompatible_nodes<'a>(
        &self,
        name: &LockName,
        queue: &Queue<'a>,
    ) -> Vec<(Contender<'a>, Recipe)> {
        let configured_recipe = self.namespace.get_recipe(name);
        let foreign_nodes =
            queue.contenders().iter().filter_map(|&node| Some((node, node.node_type.get_foreign_recipe()?)));
        let is_incompatible = |&(node, recipe): &(Contender<'_>, Recipe)| match (configured_recipe, recipe) {
            // A node does not show whether kazoo has `extra_lock_patterns`, which is supported on mapped paths.
            (Recipe::CuratorMutex, Recipe::Kazoo) if self.namespace.is_mapped(name) => {
                KAZOO_WARNING.call_once(|| {
                    tracing::warn!(
                        lock = ?name,
                        child = ?node.name,
                        "kazoo ignores this sidecar's znodes unless it sets extra_lock_patterns; \
                         set --lock-recipe NAME=kazoo"
                    );
                });
                false
            }
            _ => recipe != configured_recipe,
        };
        foreign_nodes.filter(is_incompatible).collect()
    }

    fn revoke_entry_leases(&mut self, id: EntryId, error: &RequestError) {
        for caller in self.entries[id].holders().clone() {
            if !self.leases[caller].is_revoked() {
                tracing::error!("revoked a lease, because another client may also hold its lock: {error}");
                self.revoke_lease(caller, &format!("was revoked: {error}"), None);
            }
        }
    }

    /// The entry's locks that other clients use. A holder polls their children for an incompatible
    /// successor, since a watch would wake every holder for every new waiter.
    pub(super) fn get_locks_with_rules(&self, id: EntryId) -> impl Iterator<Item = LockPath> {
        let nodes = self.entries.get(id).into_iter().flat_map(|entry| entry.nodes());
        nodes
            .filter(|node| self.namespace.has_rule(&self.locks[&node.lock].name))
            .map(|node| node.lock.clone())
    }
}

fn build_recipe_error(name: &LockName, child: &str, recipe: Recipe) -> RequestError {
    let (clients, rule) = (recipe.describe_clients(), format!("{}={recipe}", &**name));
    let message = format!(
        "lock {name:?} has the child {child:?} of {clients}, which ignores this sidecar's znodes; \
         set --lock-recipe {rule:?} on every sidecar"
    );
    RequestError::new(Reason::IncompatibleRecipe, message)
        .with("name", &**name)
        .with("child", child)
        .with("recipe", recipe)
}
