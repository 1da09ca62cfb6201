//! Any two names are independent locks, at paths that ZooKeeper accepts.

use std::collections::BTreeMap;

use lockusher::{
    config::{LockCaching, LockConfig, ZnodePath},
    lock::namespace::{Namespace, escape_name, unescape_segment},
};
use proptest::{collection::vec, prelude::*, sample};

use super::build_proptest_config;

/// Rules that overlap each other and the root.
const RULES: &[&str] = &[
    "p_{id}=/p_{id}",
    "{id}_p=/p_{id}",
    "a{id}=/locks/{id}",
    "p{id}=/other/{id}/lock",
    ".{id}=/other/.{id}",
    "{id}%=/other/%{id}",
    "a=/locks/p_",
    "p_a=/p_.",
];

/// Built mostly from a few fragments, so that names nearly collide with each other and with escaped names.
fn generate_name() -> impl Strategy<Value = String> {
    let fragments =
        &["a", "p", "p_", "_p", ".", "/", "%", "2F", "2f", "%2E", "%25", " ", "\0", "锁", "🔒", "\u{f8ff}"];
    let fragment = prop_oneof![9 => sample::select(fragments).prop_map(String::from), 1 => any::<char>().prop_map(String::from)];
    vec(fragment, 1..4).prop_map(|fragments| fragments.concat())
}

/// Follows the rules in ZooKeeper's manual, which its server applies to UTF-16 code units.
fn is_valid_znode_path(path: &str) -> bool {
    let is_forbidden = |unit| matches!(unit, 0..=0x1f | 0x7f..=0x9f | 0xd800..=0xf8ff | 0xfff0..);
    path.strip_prefix('/')
        .is_some_and(|rest| rest.split('/').all(|segment| !matches!(segment, "" | "." | "..")))
        && !path.encode_utf16().any(is_forbidden)
}

proptest! {
    #![proptest_config(build_proptest_config())]

    #[test]
    fn escaped_name_is_one_valid_segment_and_round_trips(name in generate_name()) {
        let segment = escape_name(&name);
        let path = format!("/{segment}");
        prop_assert!(!segment.contains('/') && is_valid_znode_path(&path));
        prop_assert_eq!(unescape_segment(&segment), Some(name));
    }

    #[test]
    fn name_has_only_one_encoding(segment in generate_name()) {
        prop_assert!(unescape_segment(&segment).is_none_or(|name| escape_name(&name) == segment));
    }

    #[test]
    fn no_two_names_share_a_path(
        chroot in sample::select(&["/", "/app"]),
        root in sample::select(&["/", "/locks"]),
        rules in vec(sample::select(RULES), 0..4),
        names in vec(generate_name(), 40),
    ) {
        let config = LockConfig {
            zk_root: root.parse().unwrap(),
            lock_path: rules.iter().map(|rule| rule.parse().unwrap()).collect(),
            lock_recipe: Vec::new(),
            lock_caching: LockCaching::Auto,
            fairness_window: Default::default(),
        };
        let namespace = Namespace::new(&chroot.parse::<ZnodePath>().unwrap(), &config);
        let mut owners = BTreeMap::new();
        for name in &names {
            let Ok(path) = namespace.resolve_path(name) else {
                prop_assert!(!rules.is_empty(), "{:?} is rejected", name);
                continue;
            };
            prop_assert!(is_valid_znode_path(&path) && path.starts_with(chroot), "{:?}", path);
            prop_assert_eq!(namespace.resolve_name(&path), Some(name.clone()));
            prop_assert_eq!(*owners.entry(path).or_insert(name), name);
        }
    }
}
