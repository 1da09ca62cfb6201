//! Maps names to ZooKeeper paths and back, so that any two names are independent locks.

use std::fmt::Write;

use crate::{
    config::{LockCaching, LockConfig, LockPathRule, LockRecipeRule, ZnodePath},
    model::{RequestError, is_znode_char, recipe::Recipe},
};

/// An item's lock name is this prefix and the item's id, as with the default `--stock-lock`.
pub const ITEM_LOCK_PREFIX: &str = "stock:";

/// Encodes any text as one path segment. Only `%`, `/` and what ZooKeeper forbids are percent-encoded.
pub fn escape_name(name: &str) -> String {
    let is_dot_segment = matches!(name, "." | "..");
    let mut segment = String::with_capacity(name.len());
    for c in name.chars() {
        if is_dot_segment || c == '%' || c == '/' || !is_znode_char(c) {
            for byte in c.encode_utf8(&mut [0; 4]).bytes() {
                _ = write!(segment, "%{byte:02X}");
            }
        } else {
            segment.push(c);
        }
    }
    segment
}

/// Returns `None` for a segment that [`escape_name`] never produces.
pub fn unescape_segment(segment: &str) -> Option<String> {
    let name = percent_encoding::percent_decode_str(segment).decode_utf8().ok()?;
    (escape_name(&name) == segment).then(|| name.into_owned())
}

#[derive(Clone, Debug)]
pub struct Namespace {
    chroot: String,
    /// Includes the chroot.
    root: String,
    path_rules: Vec<LockPathRule>,
    recipe_rules: Vec<LockRecipeRule>,
    caching: LockCaching,
    has_default_root: bool,
}

impl Namespace {
    pub fn new(chroot: &ZnodePath, config: &LockConfig) -> Self {
        let root = format!("{}{}", chroot.0, config.zk_root.0);
        Self {
            chroot: chroot.0.clone(),
            root,
            path_rules: config.lock_path.clone(),
            recipe_rules: config.lock_recipe.clone(),
            caching: config.lock_caching,
            has_default_root: config.has_default_root(),
        }
    }

    pub fn root(&self) -> &str {
        &self.root
    }

    /// Rejects a name whose path belongs to another name.
    pub fn resolve_path(&self, name: &str) -> Result<String, RequestError> {
        let path = self.build_path(name);
        if self.path_rules.is_empty() {
            return Ok(path);
        }
        match self.resolve_name(&path) {
            Some(other) if other != name => Err(RequestError::invalid(
                "name",
                format_args!(
                    "{name:?} maps to {path:?}, as {other:?} does; use that name, or change --lock-path"
                ),
            )),
            _ => Ok(path),
        }
    }

    /// The name that maps to `path`: by the first matching rule, or else under the root.
    pub fn resolve_name(&self, path: &str) -> Option<String> {
        let within_chroot = path.strip_prefix(&self.chroot)?;
        let from_rules = self
            .path_rules
            .iter()
            .filter_map(|rule| Some(rule.name.fill(&unescape_segment(rule.path.id_in(within_chroot)?)?)));
        let from_root =
            path.strip_prefix(&self.root).and_then(|rest| unescape_segment(rest.strip_prefix('/')?));
        from_rules.chain(from_root).find(|name| !name.is_empty() && self.build_path(name) == path)
    }

    /// Whether a `--lock-path` rule matches `name`.
    pub fn is_mapped(&self, name: &str) -> bool {
        self.path_rules.iter().any(|rule| rule.name.id_in(name).is_some())
    }

    /// Whether a `--lock-path` or `--lock-recipe` rule matches `name`, which implies other clients.
    pub fn has_rule(&self, name: &str) -> bool {
        self.is_mapped(name) || self.find_recipe_rule(name).is_some()
    }

    /// Why this sidecar must not use lock caching under the root. `None` if it may.
    pub fn get_caching_off_cause(&self, is_root_marked: bool) -> Option<&'static str> {
        match self.caching {
            LockCaching::Off => Some("--lock-caching is off"),
            LockCaching::Auto if !self.has_default_root => Some(
                "--zk-root is not the default, so other clients may use it; \
                 set --lock-caching on if only sidecars with that flag do",
            ),
            LockCaching::Auto if !is_root_marked => Some(
                "an older release may use the root, which has no marker; \
                 set --lock-caching on once every sidecar has that flag",
            ),
            LockCaching::Auto | LockCaching::On => None,
        }
    }

    /// The id of the item whose lock is `name`, if any sidecar's catalog lease can cover it. A rule that keeps
    /// the default path may be missing from another sidecar's flags.
    pub fn find_catalog_item<'a>(&self, name: &'a str) -> Option<&'a str> {
        name.strip_prefix(ITEM_LOCK_PREFIX).filter(|_| {
            !self.is_mapped(name) || self.build_path(name) == [&self.root, "/", &escape_name(name)].concat()
        })
    }

    /// Whether a catalog lease can cover the lock of the item `item_id`.
    pub fn is_catalog_item(&self, item_id: &str) -> bool {
        self.path_rules.is_empty() && self.recipe_rules.is_empty()
            || !self.has_rule(&[ITEM_LOCK_PREFIX, item_id].concat())
    }

    pub fn get_recipe(&self, name: &str) -> Recipe {
        self.find_recipe_rule(name).map_or_default(|rule| rule.recipe)
    }

    /// Whether the lock's parent znode may be deleted when idle. Other clients may require it to exist.
    pub fn is_parent_removable(&self, name: &str) -> bool {
        !self.is_mapped(name) && !self.get_recipe(name).requires_persistent_parent()
    }

    fn find_recipe_rule(&self, name: &str) -> Option<&LockRecipeRule> {
        self.recipe_rules.iter().find(|rule| rule.name.id_in(name).is_some())
    }

    /// Each znode whose children may be locks, with the suffix that follows the child in the lock's path.
    pub fn list_directories(&self) -> Vec<(String, String)> {
        let from_rules = self.path_rules.iter().map(|rule| {
            let example = rule.path.fill("id");
            let start = rule.path.prefix().rfind('/').unwrap_or(0);
            let end = example[start + 1..].find('/').map_or(example.len(), |slash| start + 1 + slash);
            (format!("{}{}", self.chroot, &example[..start]), example[end..].to_owned())
        });
        let mut directories: Vec<_> = from_rules.chain([(self.root.clone(), String::new())]).collect();
        directories.sort();
        directories.dedup();
        directories
    }

    fn build_path(&self, name: &str) -> String {
        match self.path_rules.iter().find_map(|rule| Some((rule, rule.name.id_in(name)?))) {
            Some((rule, id)) => format!("{}{}", self.chroot, rule.path.fill(&escape_name(id))),
            None => [&self.root, "/", &escape_name(name)].concat(),
        }
    }
}
