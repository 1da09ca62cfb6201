//! The stock calls and their options.

use std::time::Duration;

use super::{
    Call, Client, Pages,
    call::{impl_rpc, resolve_wait},
};
use crate::{model::RequestError, proto::*};

impl Client {
    /// Sells `quantity` of an item.
    pub fn decr_stock(&self, stock_id: impl Into<String>, quantity: i64) -> Call<DecrStockRequest> {
        Call::new(self, DecrStockRequest { stock_id: stock_id.into(), quantity, ..Default::default() })
    }

    /// Sells a cart, all or none. `items` has quantities by stock id.
    pub fn decr_cart(
        &self,
        items: impl IntoIterator<Item = (impl Into<String>, i64)>,
    ) -> Call<DecrStockRequest> {
        Call::new(self, DecrStockRequest::default()).set_items(items, |request| &mut request.items)
    }

    /// Adds stock to an item.
    pub fn incr_stock(&self, stock_id: impl Into<String>, quantity: i64) -> Call<IncrStockRequest> {
        Call::new(self, IncrStockRequest { stock_id: stock_id.into(), quantity, ..Default::default() })
    }

    /// Creates an item. With `expected` or `overwrite`, sets its count.
    pub fn set_stock(&self, stock_id: impl Into<String>, quantity: i64) -> Call<SetStockRequest> {
        Call::new(self, SetStockRequest { stock_id: stock_id.into(), quantity, ..Default::default() })
    }

    /// Reads an item.
    pub fn get_stock(&self, stock_id: impl Into<String>) -> Call<GetStockRequest> {
        Call::new(self, GetStockRequest { stock_id: stock_id.into() })
    }

    /// Restores the sale `request_id`, or only `items` of it.
    pub fn refund_stock(
        &self,
        stock_id: impl Into<String>,
        request_id: impl Into<String>,
    ) -> Call<RefundStockRequest> {
        let (stock_id, request_id) = (stock_id.into(), request_id.into());
        Call::new(self, RefundStockRequest { stock_id, request_id, ..Default::default() })
    }

    /// Takes stock that is restored unless it is confirmed within `ttl`.
    pub fn reserve_stock(&self, stock_id: impl Into<String>, quantity: i64) -> Call<ReserveStockRequest> {
        Call::new(self, ReserveStockRequest { stock_id: stock_id.into(), quantity, ..Default::default() })
    }

    /// Reserves a cart, all or none. `items` has quantities by stock id.
    pub fn reserve_cart(
        &self,
        items: impl IntoIterator<Item = (impl Into<String>, i64)>,
    ) -> Call<ReserveStockRequest> {
        Call::new(self, ReserveStockRequest::default()).set_items(items, |request| &mut request.items)
    }

    /// Changes an open reservation's `items` or `ttl`.
    pub fn update_reservation(
        &self,
        stock_id: impl Into<String>,
        request_id: impl Into<String>,
    ) -> Call<UpdateReservationRequest> {
        let (stock_id, request_id) = (stock_id.into(), request_id.into());
        Call::new(self, UpdateReservationRequest { stock_id, request_id, ..Default::default() })
    }

    /// Turns a reservation, or only `items` of it, into a sale.
    pub fn confirm_reservation(
        &self,
        stock_id: impl Into<String>,
        request_id: impl Into<String>,
    ) -> Call<ConfirmReservationRequest> {
        let (stock_id, request_id) = (stock_id.into(), request_id.into());
        Call::new(self, ConfirmReservationRequest { stock_id, request_id, ..Default::default() })
    }

    /// Restores an unconfirmed reservation.
    pub fn cancel_reservation(
        &self,
        stock_id: impl Into<String>,
        request_id: impl Into<String>,
    ) -> Call<CancelReservationRequest> {
        let (stock_id, request_id) = (stock_id.into(), request_id.into());
        Call::new(self, CancelReservationRequest { stock_id, request_id, ..Default::default() })
    }

    /// Lists an item's open reservations, in order of expiry time.
    pub fn list_reservations(&self, stock_id: impl Into<String>) -> Pages<ListReservationsRequest> {
        Pages::new(self, ListReservationsRequest { stock_id: stock_id.into(), ..Default::default() })
    }

    /// Records a write-off (a negative `delta`) or a late return.
    pub fn adjust_stock(&self, stock_id: impl Into<String>, delta: i64) -> Call<AdjustStockRequest> {
        Call::new(self, AdjustStockRequest { stock_id: stock_id.into(), delta, ..Default::default() })
    }

    /// Limits each buyer's quantity of an item. Zero removes the limit.
    pub fn set_buyer_limit(&self, stock_id: impl Into<String>, limit: i64) -> Call<SetBuyerLimitRequest> {
        Call::new(self, SetBuyerLimitRequest { stock_id: stock_id.into(), limit, ..Default::default() })
    }

    /// Returns the state of a request id.
    pub fn lookup_request(
        &self,
        stock_id: impl Into<String>,
        request_id: impl Into<String>,
    ) -> Call<LookupRequestRequest> {
        Call::new(self, LookupRequestRequest { stock_id: stock_id.into(), request_id: request_id.into() })
    }

    /// Lists the items whose ids start with `prefix`, in no order. An item may appear twice.
    pub fn list_stock(&self, prefix: impl Into<String>) -> Pages<ListStockRequest> {
        Pages::new(self, ListStockRequest { prefix: prefix.into(), ..Default::default() })
    }

    /// Deletes an item with its records and reservations.
    pub fn delete_stock(&self, stock_id: impl Into<String>) -> Call<DeleteStockRequest> {
        Call::new(self, DeleteStockRequest { stock_id: stock_id.into(), ..Default::default() })
    }

    /// Resumes all rolled-back items at their present counts.
    pub fn accept_rollback(&self) -> Call<AcceptRollbackRequest> {
        Call::new(self, AcceptRollbackRequest {})
    }

    /// Sends `operations` unchanged, with no generated ids. Each result is a response or a `refusal`.
    pub fn batch_stock(
        &self,
        operations: impl IntoIterator<Item = StockOperation>,
    ) -> Call<BatchStockRequest> {
        Call::new(self, BatchStockRequest { operations: Vec::from_iter(operations) })
    }
}

impl<R> Call<R> {
    fn set_items(
        self,
        items: impl IntoIterator<Item = (impl Into<String>, i64)>,
        get_field: fn(&mut R) -> &mut Vec<StockLine>,
    ) -> Self {
        let lines =
            items.into_iter().map(|(stock_id, quantity)| StockLine { stock_id: stock_id.into(), quantity });
        let lines = Vec::from_iter(lines);
        if lines.is_empty() {
            // The sidecar reads an empty list as "all items".
            return self.reject(RequestError::invalid("items", "is empty: give at least one item").into());
        }
        self.update_request(|request| *get_field(request) = lines)
    }
}

/// Defines the method that sets the option `$field`.
macro_rules! define_option {
    (request_id) => {
        define_option!(request_id, "Sets the idempotency key. Default: a random id.");
    };
    (refund_id) => {
        define_option!(refund_id, "Sets the idempotency key of a partial refund. Default: a random id.");
    };
    (update_id) => {
        define_option!(update_id, "Sets the idempotency key. Default: a random id.");
    };
    (lease_id) => {
        define_option!(lease_id, "Writes under the caller's exclusive lease on the item's lock.");
    };
    (buyer) => {
        define_option!(buyer, "Sets the buyer id, which an item with a buyer limit requires.");
    };
    (reason) => {
        define_option!(reason, "Sets the reason, for the sale log.");
    };
    (wait) => {
        /// Sets how long each attempt waits for the item's lock. Default: 5 s. Zero tries once.
        pub fn wait(self, wait: Duration) -> Self {
            self.update_request(|request| request.wait = Some(to_proto_duration(wait)))
        }
    };
    (ttl) => {
        /// Sets how long from now the reservation can be confirmed. A new one's default is 15 minutes.
        pub fn ttl(self, ttl: Duration) -> Self {
            self.update_request(|request| request.ttl = Some(to_proto_duration(ttl)))
        }
    };
    (items) => {
        /// Sets the quantities by stock id. An empty list is an error.
        pub fn items(self, items: impl IntoIterator<Item = (impl Into<String>, i64)>) -> Self {
            self.set_items(items, |request| &mut request.items)
        }
    };
    ($field:ident, $doc:literal) => {
        #[doc = $doc]
        pub fn $field(self, $field: impl Into<String>) -> Self {
            self.update_request(|request| request.$field = $field.into())
        }
    };
}

/// Defines a write that takes an item's lock: its retry policy, its idempotency key and its options.
macro_rules! define_write {
    ($method:ident($request:ident) -> $response:ident, $effect:ident, [$($option:ident),*], $ensure_id:expr) => {
        impl_rpc!(StockService / $method($request) -> $response, $effect {
            fn get_wait(&self) -> Option<Duration> {
                Some(resolve_wait(self.wait))
            }

            fn ensure_id(&mut self) -> Option<String> {
                let ensure_id: fn(&mut Self) -> Option<String> = $ensure_id;
                ensure_id(self)
            }
        });

        impl Call<$request> {
            $(define_option!($option);)*
            define_option!(wait);
            define_option!(lease_id);
        }
    };
}

fn generate_if_empty(id: &mut String) -> Option<String> {
    if id.is_empty() {
        *id = uuid::Uuid::new_v4().simple().to_string();
    }
    Some(id.clone())
}

define_write!(DecrStock(DecrStockRequest) -> DecrStockResponse, IdempotentWrite,
    [request_id, buyer], |request| generate_if_empty(&mut request.request_id));
define_write!(IncrStock(IncrStockRequest) -> IncrStockResponse, IdempotentWrite,
    [request_id], |request| generate_if_empty(&mut request.request_id));
define_write!(SetStock(SetStockRequest) -> SetStockResponse, IdempotentWrite,
    [request_id], |request| generate_if_empty(&mut request.request_id));
define_write!(ReserveStock(ReserveStockRequest) -> ReserveStockResponse, IdempotentWrite,
    [request_id, buyer, ttl], |request| generate_if_empty(&mut request.request_id));
define_write!(AdjustStock(AdjustStockRequest) -> AdjustStockResponse, IdempotentWrite,
    [request_id, buyer, reason], |request| generate_if_empty(&mut request.request_id));
define_write!(UpdateReservation(UpdateReservationRequest) -> UpdateReservationResponse, IdempotentWrite,
    [update_id, items, ttl], |request| generate_if_empty(&mut request.update_id));
define_write!(ConfirmReservation(ConfirmReservationRequest) -> ConfirmReservationResponse, IdempotentWrite,
    [items], |request| Some(request.request_id.clone()));
define_write!(CancelReservation(CancelReservationRequest) -> CancelReservationResponse, IdempotentWrite,
    [], |request| Some(request.request_id.clone()));
define_write!(RefundStock(RefundStockRequest) -> RefundStockResponse, IdempotentWrite,
    [refund_id, items], ensure_refund_id);
define_write!(SetBuyerLimit(SetBuyerLimitRequest) -> SetBuyerLimitResponse, NonIdempotentWrite, [], |_| None);
define_write!(DeleteStock(DeleteStockRequest) -> DeleteStockResponse, NonIdempotentWrite, [], |_| None);

/// The key of a full refund is the sale's request id.
fn ensure_refund_id(request: &mut RefundStockRequest) -> Option<String> {
    if request.items.is_empty() {
        Some(request.request_id.clone())
    } else {
        generate_if_empty(&mut request.refund_id)
    }
}

impl Call<SetStockRequest> {
    /// Sets the count only if `remaining` equals `expected`.
    pub fn expected(self, expected: i64) -> Self {
        self.update_request(|request| request.expected = Some(expected))
    }

    /// Sets the count regardless of `remaining`.
    pub fn overwrite(self) -> Self {
        self.update_request(|request| request.overwrite = true)
    }

    /// Sets whether the quantity includes reserved units.
    pub fn basis(self, basis: StockBasis) -> Self {
        self.update_request(|request| request.set_basis(basis))
    }
}

impl_rpc!(StockService / GetStock(GetStockRequest) -> GetStockResponse, None);
impl_rpc!(StockService / LookupRequest(LookupRequestRequest) -> LookupRequestResponse, None);
impl_rpc!(StockService / ListStock(ListStockRequest) -> ListStockResponse, None);
impl_rpc!(StockService / ListReservations(ListReservationsRequest) -> ListReservationsResponse, None);
impl_rpc!(StockService / AcceptRollback(AcceptRollbackRequest) -> AcceptRollbackResponse, NonIdempotentWrite);
impl_rpc!(StockService / BatchStock(BatchStockRequest) -> BatchStockResponse, NonIdempotentWrite {
    fn get_wait(&self) -> Option<Duration> {
        use stock_operation::Operation::*;
        let waits = self.operations.iter().filter_map(|entry| match entry.operation.as_ref()? {
            Decr(request) => request.get_wait(),
            Incr(request) => request.get_wait(),
            Set(request) => request.get_wait(),
            Refund(request) => request.get_wait(),
            Reserve(request) => request.get_wait(),
            Confirm(request) => request.get_wait(),
            Cancel(request) => request.get_wait(),
            SetBuyerLimit(request) => request.get_wait(),
            Delete(request) => request.get_wait(),
            Update(request) => request.get_wait(),
            Adjust(request) => request.get_wait(),
            Get(_) | Lookup(_) | ListReservations(_) => None,
        });
        waits.max()
    }
});
