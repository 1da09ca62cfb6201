//! Properties of the acquisition rule, for arbitrary children of a lock.

use lockusher::{
    lock::queue::{Contender, ContenderState, Queue},
    model::{
        Mode,
        recipe::{Recipe, format_node_prefix},
    },
};
use proptest::{collection::vec, prelude::*, sample};
use uuid::Uuid;

use super::{build_proptest_config, safety::is_conflict};

const FOREIGN_NODES: &[(&str, Mode)] = &[
    ("_c_{}-lock-", Mode::Exclusive),
    ("_c_{}-__READ__", Mode::Shared),
    ("_c_{}-__WRIT__", Mode::Exclusive),
    ("_c_{}-latch-", Mode::Exclusive),
    ("{}__lock__", Mode::Exclusive),
    ("{}__rlock__", Mode::Shared),
    ("{}-unknown-", Mode::Exclusive),
];
const RECIPES: &[Recipe] =
    &[Recipe::CuratorMutex, Recipe::CuratorReadWrite, Recipe::CuratorLatch, Recipe::Kazoo];

#[derive(Clone, Debug)]
struct Child {
    name: String,
    mode: Mode,
    number: i32,
}

impl Child {
    /// The engine recreates a lock node whose sequence number is outside this range.
    fn has_valid_sequence(&self) -> bool {
        (0..i32::MAX).contains(&self.number)
    }
}

fn generate_child(number: impl Strategy<Value = i32>) -> impl Strategy<Value = Child> {
    let semaphore = (1..4u32).prop_map(|permits| Mode::Semaphore(permits.try_into().unwrap()));
    let mode = prop_oneof![
        Just(Mode::Exclusive),
        Just(Mode::Shared),
        Just(Mode::Shared),
        semaphore.clone(),
        semaphore
    ];
    let foreign = proptest::option::weighted(0.1, sample::select(FOREIGN_NODES));
    (any::<u128>(), mode, foreign, sample::select(RECIPES), number).prop_map(
        |(id, mode, foreign, recipe, number)| {
            let id = Uuid::from_u128(id);
            let (prefix, mode) = match foreign {
                Some((pattern, mode)) => (pattern.replace("{}", &id.to_string()), mode),
                None => (format_node_prefix(id) + &recipe.format_node_suffix(mode), mode),
            };
            Child { name: format!("{prefix}{number:010}"), mode, number }
        },
    )
}

/// Includes equal, negative and saturated sequence numbers.
fn generate_children() -> impl Strategy<Value = Vec<Child>> {
    let edge_cases = sample::select(&[-1, -999_999_999, -1_000_000_000, i32::MIN, i32::MAX - 1, i32::MAX]);
    vec(generate_child(prop_oneof![8 => 0..12, 1 => edge_cases, 1 => any::<i32>()]), 0..7)
}

fn list_names(children: &[Child]) -> Vec<String> {
    children.iter().map(|child| child.name.clone()).chain(["config".into(), "v2".into()]).collect()
}

fn get_child_state<'a>(queue: &Queue<'a>, child: &Child) -> ContenderState<'a> {
    queue.get_state(queue.find_index(&child.name).expect("every contender is in the queue"))
}

proptest! {
    #![proptest_config(build_proptest_config())]

    #[test]
    fn holder_has_no_conflicting_predecessor_and_respects_permits(children in generate_children()) {
        let names = list_names(&children);
        let queue = Queue::new(&names);
        prop_assert_eq!(queue.contenders().len(), children.len());
        let holders: Vec<_> =
            children.iter().filter(|child| child.has_valid_sequence() && get_child_state(&queue, child) == ContenderState::Acquired).collect();
        for holder in &holders {
            // Other clients sort a negative number first.
            for other in children.iter().filter(|other| other.name != holder.name && other.number <= holder.number) {
                prop_assert!(!is_conflict(holder.mode, other.mode), "{:?} acquired before {:?}", holder, other);
            }
            if let Mode::Semaphore(permits) = holder.mode {
                prop_assert!(holders.len() <= permits.get() as usize);
            }
        }
    }

    #[test]
    fn waiter_never_waits_for_successor(children in generate_children()) {
        let names = list_names(&children);
        let queue = Queue::new(&names);
        for waiter in children.iter().filter(|child| child.has_valid_sequence()) {
            if let ContenderState::WaitingForPredecessor(name) = get_child_state(&queue, waiter) {
                let predecessor = children.iter().find(|child| child.name == name).unwrap();
                prop_assert!(predecessor.name != waiter.name && predecessor.number <= waiter.number);
            }
        }
    }

    #[test]
    fn holders_are_queue_prefix_and_stay_acquired_after_deletion(
        numbered in (1..8).prop_flat_map(|count| (0..count).map(|number| generate_child(Just(number))).collect::<Vec<_>>()),
        deleted_index in any::<sample::Index>(),
    ) {
        let before = list_names(&numbered);
        let before = Queue::new(&before);
        let (holders, waiters) = numbered.split_at(before.count_holders());
        prop_assert!(!holders.is_empty() && waiters.iter().all(|child| get_child_state(&before, child) != ContenderState::Acquired));

        let mut rest = numbered.clone();
        let deleted = rest.remove(deleted_index.index(rest.len()));
        let after = list_names(&rest);
        let after = Queue::new(&after);
        for holder in holders {
            prop_assert_eq!(get_child_state(&before, holder), ContenderState::Acquired);
            prop_assert!(holder.name == deleted.name || get_child_state(&after, holder) == ContenderState::Acquired);
        }
    }

    #[test]
    fn child_with_sequence_suffix_is_contender(prefix in any::<String>(), number in 0..i32::MAX) {
        let name = format!("{prefix}{number:010}");
        prop_assert!(Contender::parse(&name).is_some());
        let unnumbered = format!("{name}x");
        prop_assert!(Contender::parse(&unnumbered).is_none());
    }
}

#[test]
fn downgraded_curator_reader_blocks_writers_but_not_readers() {
    let format_name = |id, suffix| format_node_prefix(Uuid::from_u128(id)) + suffix;
    // The read node's name sorts before that of the write node whose sequence number it reuses.
    let (read_node, write_node) =
        (format_name(1, "__READ__0000000005"), format_name(2, "__WRIT__0000000005"));
    for (suffix, state_after_downgrade) in [
        ("__READ__0000000006", ContenderState::Acquired),
        ("__WRIT__0000000006", ContenderState::WaitingForPredecessor(&read_node)),
    ] {
        let children = [format_name(3, suffix), read_node.clone(), write_node.clone()];
        let queue = Queue::new(&children);
        assert_eq!((queue.contenders()[0].name, queue.count_holders()), (write_node.as_str(), 2));
        assert_ne!(queue.get_state(2), ContenderState::Acquired);
        assert_eq!(Queue::new(&children[..2]).get_state(1), state_after_downgrade);
    }
}
