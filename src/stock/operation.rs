//! A validated stock operation.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    model::{LeaseId, RequestError, limits::MAX_CART_LINES},
    proto::{StockBasis, StockLine},
};

/// A lookup's reply can have 100 cart lines, and a listing's a whole page.
const VARIABLE_REPLY_LINES: usize = 10;

/// The response of the operation's own RPC.
pub type StockResponse = crate::proto::stock_result::Result;

/// The snake-case variant name is the operation's name in the batch script.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Action {
    Sell,
    Reserve {
        ttl_ms: i64,
    },
    Update {
        ttl_ms: Option<i64>,
    },
    Restock,
    /// Adds the line's quantity, which may be negative.
    Adjust,
    Set(Precondition, StockBasis),
    Refund,
    PartialRefund,
    Confirm,
    Cancel,
    /// Sets the limit for each buyer to the line's quantity.
    Limit,
    Delete,
    /// Restores an item's expired reservations.
    Expire,
    Get,
    Lookup,
    /// Lists as many reservations as the line's quantity, after this expiry time and the operation's `request_id`.
    ListReservations {
        after_expiry_ms: i64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precondition {
    Absent,
    Equals(i64),
    None,
}

/// An operation whose fields are within their limits.
#[derive(Debug)]
pub struct Operation {
    pub action: Action,
    /// Never empty, and no item twice.
    pub lines: Vec<StockLine>,
    /// Whether the caller gave a list of items, even of one.
    pub is_cart: bool,
    /// Empty for none.
    pub request_id: String,
    /// Empty for none.
    pub buyer: String,
    /// Whether a retry by the caller applies at most once.
    pub is_idempotent: bool,
    pub wait: Duration,
    pub lease: Option<LeaseId>,
    /// Boxed, so that a sale does not pay for their size.
    pub details: Option<Box<OperationDetails>>,
}

/// The arguments of the operations that change an order or adjust an item. Each is empty if it is unset.
#[derive(Debug, Default)]
pub struct OperationDetails {
    /// The quantities of an update, a partial confirmation or a partial refund. No item twice.
    pub items: Vec<StockLine>,
    /// The `update_id` or `refund_id`.
    pub change_id: String,
    pub reason: String,
}

impl Operation {
    pub fn new(action: Action, lines: Vec<StockLine>) -> Self {
        let (request_id, buyer) = Default::default();
        Self {
            action,
            lines,
            is_cart: false,
            request_id,
            buyer,
            is_idempotent: true,
            wait: Duration::ZERO,
            lease: None,
            details: None,
        }
    }

    pub fn for_item(action: Action, stock_id: String) -> Self {
        Self::new(action, vec![StockLine { stock_id, quantity: 0 }])
    }

    /// The item that the caller named first.
    pub fn get_first_stock_id(&self) -> &str {
        &self.lines[0].stock_id
    }

    /// How many lines of a Redis pipeline the operation counts as. This also bounds the size of a reply, which a
    /// read's request does not predict.
    pub(super) fn count_pipeline_lines(&self) -> usize {
        match self.action {
            Action::Lookup | Action::ListReservations { .. } => VARIABLE_REPLY_LINES,
            _ => self.lines.len(),
        }
    }

    pub fn is_write(&self) -> bool {
        !matches!(self.action, Action::Get | Action::Lookup | Action::ListReservations { .. })
    }

    pub(super) fn get_items(&self) -> &[StockLine] {
        self.details.as_ref().map_or(&[], |details| &details.items)
    }

    /// For an operation on an earlier request: sets `lines`, whose locks it takes, to the named item, `cart_ids`
    /// and the items of `details`.
    pub fn set_locked_items(&mut self, cart_ids: impl Iterator<Item = String>) -> Result<(), RequestError> {
        let mut ids =
            BTreeSet::from_iter(cart_ids.chain(self.get_items().iter().map(|line| line.stock_id.clone())));
        ids.remove(self.get_first_stock_id());
        if ids.len() >= MAX_CART_LINES {
            let problem = format!(
                "and the request's present items are {} distinct items, and the limit is {MAX_CART_LINES}; remove \
                 items in one call and add others in the next, and give a present item as stock_id",
                ids.len() + 1
            );
            return Err(RequestError::invalid("items", problem).with("limit", MAX_CART_LINES));
        }
        self.lines.truncate(1);
        self.lines.extend(ids.into_iter().map(|stock_id| StockLine { stock_id, quantity: 0 }));
        Ok(())
    }
}

/// Returns `lines` with their indexes, sorted by item id, because the script identifies a cart by its sorted ids.
pub(super) fn sort_lines(lines: &[StockLine]) -> Vec<(usize, &StockLine)> {
    let mut lines = Vec::from_iter(lines.iter().enumerate());
    lines.sort_by_key(|(_, line)| &line.stock_id);
    lines
}
