//! A stream over the entries of a paged RPC.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{Stream, future::BoxFuture};
use tokio::time::Instant;

use super::{Call, Client, Error, call::Rpc};
use crate::proto::{
    ListLocksRequest, ListReservationsRequest, ListStockRequest, LockSummary, Reservation, StockSummary,
};

pub trait PagedRpc: Rpc + Unpin {
    type Entry: Unpin;

    fn set_page_size(&mut self, page_size: i32);

    /// Returns the entries of `page`, and the request for the next page if there is one.
    fn split_page(self, page: Self::Response) -> (Vec<Self::Entry>, Option<Self>);
}

macro_rules! impl_paged_rpc {
    ($request:ident, $field:ident: $entry:ident) => {
        impl PagedRpc for $request {
            type Entry = $entry;

            fn set_page_size(&mut self, page_size: i32) {
                self.page_size = page_size;
            }

            fn split_page(self, page: Self::Response) -> (Vec<$entry>, Option<Self>) {
                let page_token = page.next_page_token;
                (page.$field, (!page_token.is_empty()).then_some(Self { page_token, ..self }))
            }
        }
    };
}

impl_paged_rpc!(ListStockRequest, items: StockSummary);
impl_paged_rpc!(ListReservationsRequest, reservations: Reservation);
impl_paged_rpc!(ListLocksRequest, locks: LockSummary);

/// A [`Stream`] of a listing's entries, which fetches each page when it is needed. It ends after an error.
#[must_use = "a stream fetches nothing until it is polled"]
pub struct Pages<R: PagedRpc> {
    client: Client,
    entries: std::vec::IntoIter<R::Entry>,
    next_request: Option<R>,
    pending_page: Option<BoxFuture<'static, Result<R::Response, Error>>>,
    total_timeout: Duration,
    first_poll_time: Option<Instant>,
}

impl<R: PagedRpc> Pages<R> {
    pub(super) fn new(client: &Client, request: R) -> Self {
        Self {
            client: client.clone(),
            entries: Default::default(),
            next_request: Some(request),
            pending_page: None,
            total_timeout: Duration::MAX,
            first_poll_time: None,
        }
    }

    /// Limits the whole iteration, from the first poll. Default: no limit.
    pub fn total_timeout(self, total_timeout: Duration) -> Self {
        Self { total_timeout, ..self }
    }

    /// Sets the number of entries in a page. Default: 100. At most 1,000.
    pub fn page_size(mut self, page_size: i32) -> Self {
        if let Some(request) = &mut self.next_request {
            request.set_page_size(page_size);
        }
        self
    }
}

impl<R: PagedRpc> Stream for Pages<R> {
    type Item = Result<R::Entry, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { client, entries, next_request, pending_page, total_timeout, first_poll_time } =
            self.get_mut();
        loop {
            if let Some(entry) = entries.next() {
                return Poll::Ready(Some(Ok(entry)));
            }
            let Some(request) = next_request else { return Poll::Ready(None) };
            let page = pending_page.get_or_insert_with(|| {
                let elapsed = first_poll_time.get_or_insert_with(Instant::now).elapsed();
                Call::new(client, request.clone())
                    .total_timeout(total_timeout.saturating_sub(elapsed))
                    .into_future()
            });
            let page = ready!(page.as_mut().poll(context));
            *pending_page = None;
            let request = next_request.take().expect("a pending page has a request");
            let (page_entries, following_request) = request.split_page(page?);
            (*entries, *next_request) = (page_entries.into_iter(), following_request);
        }
    }
}
