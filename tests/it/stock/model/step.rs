//! The model's inputs and outputs.

use std::collections::BTreeMap;

use lockusher::proto::{RequestKind as Kind, RequestState as State, StockBasis};

pub type Lines = BTreeMap<String, i64>;

#[derive(Clone, Debug)]
pub enum Step {
    /// A sale or a reservation.
    Take {
        kind: Kind,
        lines: Lines,
        id: String,
        buyer: String,
    },
    Restock {
        item: String,
        quantity: i64,
        id: String,
    },
    Set {
        item: String,
        quantity: i64,
        id: String,
        expected: Option<i64>,
        overwrite: bool,
        basis: StockBasis,
    },
    /// A refund, a cancellation or a confirmation, identified by its target state.
    Transition {
        to: State,
        item: String,
        id: String,
    },
    /// Empty `lines` leave the items unchanged.
    Update {
        item: String,
        id: String,
        lines: Lines,
        update_id: String,
    },
    PartialConfirm {
        item: String,
        id: String,
        lines: Lines,
    },
    PartialRefund {
        item: String,
        id: String,
        lines: Lines,
        refund_id: String,
    },
    Adjust {
        item: String,
        delta: i64,
        id: String,
        buyer: String,
    },
    Limit {
        item: String,
        limit: i64,
    },
    Delete {
        item: String,
    },
}

/// Each item's `remaining` and the response's other field as text, or the error reason.
pub type Outcome = Result<(Vec<i64>, String), String>;

pub(super) fn reject<T>(reason: &str) -> Result<T, String> {
    Err(reason.into())
}
