//! The model's items and requests, and the operations on whole requests.

use std::collections::BTreeMap;

use lockusher::proto::{RefundOutcome, RequestKind as Kind, RequestState as State, StockBasis};

use super::step::{Lines, Outcome, Step, reject};

#[derive(Default)]
pub struct Item {
    pub remaining: i64,
    /// The net quantity that restocks and sets added.
    pub supplied: i64,
    pub limit: i64,
    pub shortfall: i64,
    /// The index in `requests` of each request id.
    pub(super) records: BTreeMap<String, usize>,
    /// The requests that count towards the limit.
    pub(super) counted: Vec<usize>,
    pub(super) buyer_counts: BTreeMap<String, i64>,
}

impl Item {
    /// Restores `quantity` units of the request at `index`.
    pub(super) fn release_units(&mut self, index: usize, buyer: &str, quantity: i64) {
        if self.counted.contains(&index) {
            self.add_buyer_count(buyer, -quantity);
        }
        self.add_units(quantity);
    }

    pub(super) fn add_buyer_count(&mut self, buyer: &str, quantity: i64) {
        let count = self.buyer_counts.entry(buyer.into()).or_default();
        *count = (*count + quantity).max(0);
    }

    pub(super) fn check_buyer_limit(&self, buyer: &str, quantity: i64) -> Result<(), String> {
        if self.limit > 0 && buyer.is_empty() {
            reject("INVALID_ARGUMENT")
        } else if self.limit > 0 && self.buyer_counts.get(buyer).unwrap_or(&0) + quantity > self.limit {
            reject("BUYER_LIMIT_REACHED")
        } else {
            Ok(())
        }
    }

    fn add_units(&mut self, quantity: i64) {
        self.set_balance(self.remaining - self.shortfall + quantity);
    }

    /// `balance` is the quantity on hand minus the quantity reserved.
    fn set_balance(&mut self, balance: i64) {
        (self.remaining, self.shortfall) = (balance.max(0), (-balance).max(0));
    }
}

#[derive(Clone, Default)]
pub struct Request {
    pub kind: Kind,
    pub state: State,
    /// What it holds now, or held when it was restored as a whole.
    pub lines: Lines,
    /// The total of its partial refunds.
    pub refunded: Lines,
    /// What a replay must match.
    pub(super) original: Lines,
    pub(super) buyer: String,
    pub(super) is_partly_confirmed: bool,
    /// The items of each update id and refund id.
    pub(super) change_ids: BTreeMap<String, Lines>,
    response: Lines,
}

#[derive(Default)]
pub struct Model {
    pub items: BTreeMap<String, Item>,
    pub(super) requests: Vec<Request>,
    /// The item id, request id and request index of each record that a deletion removed, oldest first.
    deleted_records: Vec<(String, String, usize)>,
}

impl Model {
    pub fn apply(&mut self, step: &Step) -> Outcome {
        match step {
            Step::Take { kind, lines, id, buyer } => self.take(*kind, lines, id, buyer),
            Step::Restock { item, quantity, id } => {
                self.apply_supply(Kind::Restock, item, *quantity, id, "", |current| match current {
                    Some(current) => Ok(current.remaining - current.shortfall + quantity),
                    None => reject("UNKNOWN_STOCK"),
                })
            }
            Step::Set { item, quantity, id, expected, overwrite, basis } => {
                let reserved = self.items.get(item).map_or(0, |_| self.sum_quantities(item, State::Reserved));
                let is_on_hand = *basis == StockBasis::OnHand;
                // A replay must match the basis, as that of a sale must match the buyer.
                let variant = if is_on_hand { "on hand" } else { "" };
                self.apply_supply(Kind::Set, item, *quantity, id, variant, |current| {
                    match (current, *expected) {
                        (None, Some(_)) => reject("UNKNOWN_STOCK"),
                        (Some(current), Some(expected)) if current.remaining != expected => {
                            reject("STOCK_CHANGED")
                        }
                        (Some(_), None) if !overwrite => reject("STOCK_EXISTS"),
                        (Some(current), _)
                            if *basis == StockBasis::Unspecified
                                && (*overwrite && reserved > 0 || current.shortfall > 0) =>
                        {
                            reject("OPEN_RESERVATIONS")
                        }
                        _ => Ok(if is_on_hand { quantity - reserved } else { *quantity }),
                    }
                })
            }
            Step::Transition { to, item, id } => {
                let detail = self.transition(*to, item, id)?;
                Ok((self.list_remaining([item]), detail))
            }
            Step::Update { item, id, lines, update_id } => {
                self.update_reservation(item, id, lines, update_id)
            }
            Step::PartialConfirm { item, id, lines } => {
                let detail = self.confirm_reservation(item, id, Some(lines))?;
                Ok((self.list_remaining([item]), detail))
            }
            Step::PartialRefund { item, id, lines, refund_id } => {
                let outcome = self.refund_lines(item, id, lines, refund_id)?;
                Ok((self.list_remaining([item]), outcome.as_str_name().into()))
            }
            Step::Adjust { item, delta, id, buyer } => {
                let response =
                    self.apply_supply(Kind::Adjustment, item, *delta, id, buyer, |current| match current {
                        Some(current) if current.remaining + delta < 0 => reject("INSUFFICIENT_STOCK"),
                        Some(current) => Ok(current.remaining - current.shortfall + delta),
                        None => reject("UNKNOWN_STOCK"),
                    })?;
                if response.1 == "false" && *delta > 0 {
                    self.items.get_mut(item).unwrap().add_buyer_count(buyer, -delta);
                }
                Ok(response)
            }
            Step::Limit { item, limit } => {
                let item = self.items.get_mut(item).ok_or("UNKNOWN_STOCK")?;
                item.limit = *limit;
                item.counted.retain(|_| *limit > 0);
                item.buyer_counts.retain(|_, _| *limit > 0);
                Ok((vec![item.remaining], String::new()))
            }
            Step::Delete { item } => {
                let deleted = self.items.remove(item);
                let records = deleted.iter().flat_map(|deleted| &deleted.records);
                self.deleted_records.extend(records.map(|(id, &index)| (item.clone(), id.clone(), index)));
                Ok((vec![], deleted.is_some().to_string()))
            }
        }
    }

    pub(super) fn list_remaining<'a>(&self, items: impl IntoIterator<Item = &'a String>) -> Vec<i64> {
        items.into_iter().filter_map(|name| Some(self.items.get(name)?.remaining)).collect()
    }

    /// The lines of the request at `index`, less those of deleted items.
    pub(super) fn get_live_lines(&self, index: usize, id: &str) -> Lines {
        let lines = self.requests[index].lines.clone().into_iter();
        lines.filter(|(name, _)| self.get_record_index(name, id) == Some(index)).collect()
    }

    /// The request that a refund or a lookup finds: the item's own, or a cart that the item was deleted from.
    pub fn find_request(&self, item: &str, id: &str) -> Option<&Request> {
        self.find_request_index(item, id).map(|index| &self.requests[index])
    }

    pub(super) fn find_request_index(&self, item: &str, id: &str) -> Option<usize> {
        if let Some(index) = self.get_record_index(item, id) {
            // An update may have removed `item`, and all the other items may have been deleted since.
            return (!self.get_live_lines(index, id).is_empty()).then_some(index);
        }
        let mut deleted =
            self.deleted_records.iter().rev().filter(|record| record.0 == item && record.1 == id);
        deleted.find_map(|&(.., index)| (!self.get_live_lines(index, id).is_empty()).then_some(index))
    }

    pub(super) fn get_record_index(&self, item: &str, id: &str) -> Option<usize> {
        self.items.get(item)?.records.get(id).copied()
    }

    fn get_request(&self, item: &str, id: &str) -> Option<&Request> {
        Some(&self.requests[*self.items.get(item)?.records.get(id)?])
    }

    /// The item's total quantity in sales and reservations that are in `state`.
    pub fn sum_quantities(&self, item: &str, state: State) -> i64 {
        let requests = self.items[item].records.values().map(|&index| &self.requests[index]);
        let orders = requests.filter(|request| matches!(request.kind, Kind::Sale | Kind::Reservation));
        orders.filter(|request| request.state == state).filter_map(|request| request.lines.get(item)).sum()
    }

    /// Expires one open reservation.
    pub fn expire_reservation(&mut self, item: &str, id: &str) {
        self.restore(self.items[item].records[id], id, State::Lapsed);
    }

    fn replay(&self, kind: Kind, lines: &Lines, id: &str, buyer: &str) -> Option<Outcome> {
        let records =
            Vec::from_iter(lines.keys().filter_map(|item| Some((item, self.get_request(item, id)?))));
        for &(item, stored) in &records {
            let same = (stored.kind, &*stored.buyer, stored.original.get(item))
                == (kind, buyer, lines.get(item))
                && stored.original.keys().eq(lines.keys());
            let blocks = stored.state == State::Blocked && matches!(kind, Kind::Sale | Kind::Reservation);
            if !same && !blocks {
                return Some(reject("REQUEST_ID_REUSED"));
            } else if !matches!(stored.state, State::Applied | State::Reserved)
                || self.find_request(item, id).is_none()
            {
                return Some(reject("SALE_CANCELLED"));
            }
        }
        let response = |item: &String| match self.get_request(item, id) {
            Some(stored) => stored.response[item],
            None => self.items.get(item).map_or(0, |item| item.remaining),
        };
        (!records.is_empty()).then(|| Ok((lines.keys().map(response).collect(), true.to_string())))
    }

    fn save_request(&mut self, kind: Kind, state: State, lines: &Lines, id: &str, buyer: &str) -> Outcome {
        let index = self.requests.len();
        // A request without an id is kept under one that no step uses, so that the sums include it.
        let id = if id.is_empty() { format!("#{index}") } else { id.into() };
        let response = Lines::from_iter(lines.keys().map(|name| {
            let item = self.items.get_mut(name).unwrap();
            item.records.insert(id.clone(), index);
            (name.clone(), item.remaining)
        }));
        let remaining = response.values().copied().collect();
        let (original, lines, buyer) = (lines.clone(), lines.clone(), buyer.into());
        self.requests.push(Request { kind, state, lines, original, buyer, response, ..Default::default() });
        Ok((remaining, false.to_string()))
    }

    fn take(&mut self, kind: Kind, lines: &Lines, id: &str, buyer: &str) -> Outcome {
        if let Some(outcome) = self.replay(kind, lines, id, buyer) {
            return outcome;
        }
        for (name, quantity) in lines {
            self.items.get(name).ok_or("UNKNOWN_STOCK")?.check_buyer_limit(buyer, *quantity)?;
        }
        if lines.iter().any(|(name, &quantity)| self.items[name].remaining < quantity) {
            return reject("INSUFFICIENT_STOCK");
        }
        for (name, quantity) in lines {
            let item = self.items.get_mut(name).unwrap();
            item.remaining -= quantity;
            if item.limit > 0 {
                item.counted.push(self.requests.len());
                item.add_buyer_count(buyer, *quantity);
            }
        }
        self.save_request(
            kind,
            if kind == Kind::Sale { State::Applied } else { State::Reserved },
            lines,
            id,
            buyer,
        )
    }

    fn apply_supply(
        &mut self,
        kind: Kind,
        name: &str,
        quantity: i64,
        id: &str,
        variant: &str,
        compute_balance: impl Fn(Option<&Item>) -> Result<i64, String>,
    ) -> Outcome {
        let lines = Lines::from([(name.into(), quantity)]);
        if let Some(outcome) = self.replay(kind, &lines, id, variant) {
            return outcome;
        }
        let balance = compute_balance(self.items.get(name))?;
        let item = self.items.entry(name.into()).or_default();
        item.supplied += balance - (item.remaining - item.shortfall);
        item.set_balance(balance);
        self.save_request(kind, State::Applied, &lines, id, variant)
    }

    fn transition(&mut self, to: State, item: &str, id: &str) -> Result<String, String> {
        if to == State::Applied {
            return self.confirm_reservation(item, id, None);
        }
        let outcome = |outcome: RefundOutcome| Ok(outcome.as_str_name().into());
        let Some(index) = self.find_request_index(item, id) else {
            self.items.get(item).ok_or("UNKNOWN_STOCK")?;
            self.save_request(Kind::Unspecified, State::Blocked, &Lines::from([(item.into(), 0)]), id, "")?;
            return outcome(RefundOutcome::NoSuchSale);
        };
        match (to, self.requests[index].kind, self.requests[index].state) {
            (_, Kind::Restock | Kind::Set | Kind::Adjustment, _) | (State::Cancelled, Kind::Sale, _) => {
                reject("REQUEST_ID_REUSED")
            }
            (State::Cancelled, _, State::Applied) => reject("RESERVATION_CONFIRMED"),
            (_, _, State::Blocked) => outcome(RefundOutcome::NoSuchSale),
            (_, _, State::Applied | State::Reserved) => {
                self.restore(index, id, to);
                outcome(RefundOutcome::Restored)
            }
            _ => outcome(RefundOutcome::AlreadyRefunded),
        }
    }

    fn restore(&mut self, index: usize, id: &str, state: State) {
        self.requests[index].state = state;
        for (name, quantity) in self.get_live_lines(index, id) {
            self.items.get_mut(&name).unwrap().release_units(index, &self.requests[index].buyer, quantity);
        }
    }
}
