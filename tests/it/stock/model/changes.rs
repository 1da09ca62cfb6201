//! The model's operations that change a request's lines: updates, confirmations and partial refunds.

use lockusher::proto::{RefundOutcome, RequestKind as Kind, RequestState as State};

use super::{
    state::Model,
    step::{Lines, Outcome, reject},
};

fn get_quantity(lines: &Lines, item: &str) -> i64 {
    lines.get(item).copied().unwrap_or(0)
}

impl Model {
    /// Returns the index of a reservation that is open or confirmed.
    fn find_reservation(&self, item: &str, id: &str) -> Result<usize, String> {
        let Some(index) = self.find_request_index(item, id) else {
            return reject(if self.items.contains_key(item) {
                "UNKNOWN_RESERVATION"
            } else {
                "UNKNOWN_STOCK"
            });
        };
        match (self.requests[index].kind, self.requests[index].state) {
            (Kind::Reservation, State::Reserved | State::Applied) => Ok(index),
            (Kind::Reservation | Kind::Unspecified, _) => reject("SALE_CANCELLED"),
            _ => reject("REQUEST_ID_REUSED"),
        }
    }

    fn is_replayed_change(&self, index: usize, change_id: &str, lines: &Lines) -> Result<bool, String> {
        match self.requests[index].change_ids.get(change_id).filter(|_| !change_id.is_empty()) {
            Some(stored) if stored != lines => reject("REQUEST_ID_REUSED"),
            stored => Ok(stored.is_some()),
        }
    }

    fn check_quantities(&self, lines: &Lines, held_lines: &Lines) -> Result<(), String> {
        match lines.iter().find(|&(name, &quantity)| quantity > get_quantity(held_lines, name)) {
            Some((name, _)) if self.items.contains_key(name) => reject("QUANTITY_EXCEEDED"),
            Some(_) => reject("UNKNOWN_STOCK"),
            None => Ok(()),
        }
    }

    /// Reduces the request's line of `item` by `quantity`.
    fn release_line(&mut self, index: usize, item: &str, quantity: i64) {
        *self.requests[index].lines.get_mut(item).unwrap() -= quantity;
        self.items.get_mut(item).unwrap().release_units(index, &self.requests[index].buyer, quantity);
    }

    pub(super) fn update_reservation(
        &mut self,
        item: &str,
        id: &str,
        lines: &Lines,
        update_id: &str,
    ) -> Outcome {
        let index = self.find_reservation(item, id)?;
        let is_replay = self.is_replayed_change(index, update_id, lines)?;
        if !is_replay {
            let request = &self.requests[index];
            if request.state == State::Applied {
                return reject("RESERVATION_CONFIRMED");
            } else if lines.is_empty() && self.get_live_lines(index, id) != request.lines {
                return reject("UNKNOWN_STOCK");
            } else if !lines.is_empty() {
                self.replace_lines(index, id, lines)?;
            }
            self.requests[index].change_ids.insert(update_id.into(), lines.clone());
        }
        let named_item = item.to_owned();
        let items = [&named_item].into_iter().chain(self.requests[index].lines.keys());
        Ok((self.list_remaining(items), is_replay.to_string()))
    }

    fn replace_lines(&mut self, index: usize, id: &str, lines: &Lines) -> Result<(), String> {
        let (held_lines, buyer) = (self.get_live_lines(index, id), self.requests[index].buyer.clone());
        let get_increase = |name: &str| lines[name] - get_quantity(&held_lines, name);
        // A line that is older than the item's limit counts as a whole once it grows.
        let get_count_increase = |model: &Self, name: &str| match model.items[name].counted.contains(&index) {
            true => get_increase(name),
            false => lines[name],
        };
        for name in lines.keys() {
            let item = self.items.get(name).ok_or("UNKNOWN_STOCK")?;
            if self.get_record_index(name, id).is_some_and(|other| other != index) {
                return reject("REQUEST_ID_REUSED");
            } else if get_increase(name) > 0 {
                item.check_buyer_limit(&buyer, get_count_increase(self, name))?;
            }
        }
        if lines.keys().any(|name| get_increase(name) > self.items[name].remaining) {
            return reject("INSUFFICIENT_STOCK");
        }
        for (name, quantity) in &held_lines {
            self.release_line(index, name, (quantity - get_quantity(lines, name)).max(0));
        }
        for name in lines.keys().filter(|name| get_increase(name) > 0) {
            let count_increase = get_count_increase(self, name);
            let item = self.items.get_mut(name).unwrap();
            item.remaining -= get_increase(name);
            if item.limit > 0 {
                item.counted.push(index);
                item.add_buyer_count(&buyer, count_increase);
            }
            // An item that was deleted and created again was not part of the original request.
            if item.records.insert(id.into(), index).is_none() {
                self.requests[index].original.entry(name.clone()).and_modify(|quantity| *quantity = 0);
            }
        }
        self.requests[index].lines = lines.clone();
        Ok(())
    }

    /// Returns `replayed` as text.
    pub(super) fn confirm_reservation(
        &mut self,
        item: &str,
        id: &str,
        lines: Option<&Lines>,
    ) -> Result<String, String> {
        let index = self.find_reservation(item, id)?;
        let (request, held_lines) = (&self.requests[index], self.get_live_lines(index, id));
        if request.state == State::Applied {
            let is_same = lines.map_or(!request.is_partly_confirmed, |lines| {
                lines.keys().all(|name| request.lines.contains_key(name))
                    && held_lines.iter().all(|(name, quantity)| {
                        quantity + get_quantity(&request.refunded, name) == get_quantity(lines, name)
                    })
            });
            return if is_same { Ok(true.to_string()) } else { reject("RESERVATION_CONFIRMED") };
        } else if lines.is_none() && held_lines != request.lines {
            return reject("UNKNOWN_STOCK");
        }
        let lines = lines.unwrap_or(&held_lines);
        self.check_quantities(lines, &held_lines)?;
        let get_on_hand = |name| self.sum_quantities(name, State::Reserved) - self.items[name].shortfall;
        if lines.iter().any(|(name, &quantity)| get_on_hand(name.as_str()) < quantity) {
            return reject("INSUFFICIENT_STOCK");
        }
        self.requests[index].is_partly_confirmed = *lines != self.requests[index].lines;
        self.requests[index].state = State::Applied;
        for (name, quantity) in &held_lines {
            self.release_line(index, name, quantity - get_quantity(lines, name));
        }
        Ok(false.to_string())
    }

    pub(super) fn refund_lines(
        &mut self,
        item: &str,
        id: &str,
        lines: &Lines,
        refund_id: &str,
    ) -> Result<RefundOutcome, String> {
        let Some(index) = self.find_request_index(item, id) else {
            return reject(if self.items.contains_key(item) { "UNKNOWN_SALE" } else { "UNKNOWN_STOCK" });
        };
        let held_lines = match (self.requests[index].kind, self.requests[index].state) {
            (Kind::Restock | Kind::Set | Kind::Adjustment, _) => return reject("REQUEST_ID_REUSED"),
            (_, State::Blocked | State::Reserved) => return reject("UNKNOWN_SALE"),
            (_, State::Applied) => self.get_live_lines(index, id),
            (_, State::Refunded) => Lines::new(),
            _ => return reject("SALE_CANCELLED"),
        };
        if self.is_replayed_change(index, refund_id, lines)? {
            return Ok(RefundOutcome::AlreadyRefunded);
        }
        self.check_quantities(lines, &held_lines)?;
        for (name, &quantity) in lines {
            self.release_line(index, name, quantity);
            *self.requests[index].refunded.entry(name.clone()).or_default() += quantity;
        }
        self.requests[index].change_ids.insert(refund_id.into(), lines.clone());
        if self.get_live_lines(index, id).values().all(|&quantity| quantity == 0) {
            self.requests[index].state = State::Refunded;
        }
        Ok(RefundOutcome::Restored)
    }
}
