//! Lock settings: ZooKeeper paths, recipes, caching and the fairness window.

use std::{str::FromStr, time::Duration};

use strum::VariantNames;

use crate::model::{Template, is_znode_char, recipe::Recipe};

const DEFAULT_ROOT: &str = "/lockusher";

/// An absolute ZooKeeper path, stored without a trailing slash, so that `/` is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ZnodePath(pub String);

impl FromStr for ZnodePath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = super::validate_name(text)?;
        let path = text.trim_end_matches('/');
        if !text.starts_with('/') {
            Err(format!("the path {text:?} must start with /"))
        } else if path.split('/').skip(1).any(|segment| matches!(segment, "" | "." | "..")) {
            Err(format!("the path {text:?} has an empty, . or .. segment"))
        } else if let Some(invalid_char) = path.chars().find(|&c| !is_znode_char(c)) {
            Err(format!("ZooKeeper allows no {invalid_char:?} in a path"))
        } else {
            Ok(Self(path.into()))
        }
    }
}

/// `NAME=PATH`, with `{id}` on both sides or on neither.
#[derive(Clone, Debug)]
pub struct LockPathRule {
    pub name: Template,
    pub path: Template,
}

impl FromStr for LockPathRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Spaces may follow the comma between two rules.
        let text = super::validate_name(text.trim_start_matches(' '))?;
        let (name, path) =
            text.split_once('=').ok_or("expected NAME=PATH, as in 'product_{id}=/product_{id}'")?;
        let name: Template = name.trim().parse()?;
        let path: Template = path.trim_start().parse::<ZnodePath>()?.0.parse()?;
        if name.has_id() != path.has_id() {
            return Err("{id} must appear on both sides of = or on neither".into());
        }
        Ok(Self { name, path })
    }
}

/// `NAME=RECIPE`. `NAME` may contain `{id}`.
#[derive(Clone, Debug)]
pub struct LockRecipeRule {
    pub name: Template,
    pub recipe: Recipe,
}

impl FromStr for LockRecipeRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Spaces may follow the comma between two rules.
        let text = super::validate_name(text.trim_start_matches(' '))?;
        let (name, recipe) = text.rsplit_once('=').ok_or("expected NAME=RECIPE, as in 'job_{id}=kazoo'")?;
        let name = name.trim().parse().map_err(|error| format!("invalid NAME: {error}"))?;
        let recipe = recipe.trim();
        let recipe = recipe.parse().map_err(|_| {
            format!("unknown recipe {recipe:?}; expected one of {}", Recipe::VARIANTS.join(", "))
        })?;
        Ok(Self { name, recipe })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LockCaching {
    Auto,
    On,
    Off,
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Locks")]
pub struct LockConfig {
    /// The parent znode of all locks that have no --lock-path
    #[arg(long, env = "LOCKUSHER_ZK_ROOT", value_name = "PATH", default_value = DEFAULT_ROOT)]
    pub zk_root: ZnodePath,

    /// Map a lock name to another service's path, as in 'product_{id}=/product_{id}'. Repeat it, or separate with commas
    #[arg(long, env = "LOCKUSHER_LOCK_PATH", value_name = "NAME=PATH", value_delimiter = ',')]
    pub lock_path: Vec<LockPathRule>,

    /// The recipe that other clients use on a lock, as in 'job_{id}=kazoo': curator-mutex (the default),
    /// curator-read-write, curator-latch or kazoo. Repeat it, or separate with commas
    #[arg(long, env = "LOCKUSHER_LOCK_RECIPE", value_name = "NAME=RECIPE", value_delimiter = ',')]
    pub lock_recipe: Vec<LockRecipeRule>,

    /// Requests that arrive within this duration share one queue entry. 0 gives each its own
    #[arg(long, env = "LOCKUSHER_FAIRNESS_WINDOW", value_name = "DURATION", default_value = "10ms",
          value_parser = super::parse_duration)]
    pub fairness_window: Duration,

    /// Use one lease for all items' sales, and respond to Release before the znode is deleted. Only sidecars
    /// with this flag may use the root. auto is on under a default --zk-root that such a sidecar created
    #[arg(
        long,
        env = "LOCKUSHER_LOCK_CACHING",
        value_name = "MODE",
        default_value = "auto",
        ignore_case = true
    )]
    pub lock_caching: LockCaching,
}

impl LockConfig {
    pub fn has_default_root(&self) -> bool {
        self.zk_root.0 == DEFAULT_ROOT
    }

    /// Rejects a `--lock-recipe` rule that would have no effect, since its lock could then have two holders.
    pub fn validate_recipe_rules(&self) -> Result<(), String> {
        for (index, LockRecipeRule { name, recipe }) in self.lock_recipe.iter().enumerate() {
            if let Some(earlier) =
                self.lock_recipe[..index].iter().find(|rule| rule.name.is_superset_of(name))
            {
                return Err(format!(
                    "--lock-recipe '{name}={recipe}' is unreachable: the earlier rule '{}={}' matches the same \
                     names; remove one, or put the more specific rule first",
                    earlier.name, earlier.recipe
                ));
            }
            let is_lock_name = self.lock_path.iter().any(|rule| rule.name == *name);
            if !is_lock_name && let Some(rule) = self.lock_path.iter().find(|rule| rule.path == *name) {
                return Err(format!(
                    "--lock-recipe '{name}={recipe}' has a path instead of a lock name; use '{}={recipe}'",
                    rule.name
                ));
            }
        }
        Ok(())
    }
}
