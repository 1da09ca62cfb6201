//! Runs acquire/release loops on any lock service, and checks mutual exclusion and fencing tokens.

use std::{cell::Cell, rc::Rc};

use super::{
    driver::{Caller, RunControl, run_callers},
    failure::Failure,
    names::Names,
    report::Report,
};

/// One caller's client of a lock service.
pub trait LockClient: 'static {
    /// Acquires all of `names`. A service with fencing tokens pushes one to `tokens` for each name.
    fn acquire(
        &mut self,
        names: &[String],
        tokens: &mut Vec<i64>,
    ) -> impl Future<Output = Result<(), Failure>>;

    fn release(&mut self) -> impl Future<Output = Result<(), Failure>>;

    /// The maximum number of concurrent holders that this client's lock mode allows.
    fn permits(&self) -> u32 {
        1
    }
}

/// Runs an acquire/release loop on each client. The check fails if a lock has more holders than permits, or
/// if an exclusive lock's fencing token does not increase.
pub async fn run_lock_clients(clients: Vec<impl LockClient>, names: Names, control: &RunControl) -> Report {
    let table =
        Rc::new(LockTable { locks: (0..names.count()).map(|_| LockState::default()).collect(), names });
    let contenders = clients.into_iter().enumerate().map(|(caller_index, client)| Contender {
        client,
        caller_index,
        table: table.clone(),
        lock_indexes: Vec::new(),
        names: Vec::new(),
        tokens: Vec::new(),
    });
    run_callers(contenders.collect(), control).await
}

struct LockTable {
    names: Names,
    locks: Vec<LockState>,
}

#[derive(Default)]
struct LockState {
    holders: Cell<u32>,
    /// The minimum `permits` among the current holders.
    permits: Cell<u32>,
    last_token: Cell<i64>,
}

impl LockState {
    fn record_grant(&self, name: &str, permits: u32, token: Option<i64>) -> Result<(), Failure> {
        let other_holders = self.holders.replace(self.holders.get() + 1);
        self.permits
            .update(|min_permits| if other_holders == 0 { permits } else { min_permits.min(permits) });
        let max_holders = self.permits.get();
        Failure::ensure(
            other_holders < max_holders,
            format_args!("{name:?} had {} holders, and allows {max_holders}", other_holders + 1),
        )?;
        let Some(token) = token.filter(|_| permits == 1) else { return Ok(()) };
        let previous = self.last_token.replace(token);
        Failure::ensure(
            token > previous,
            format_args!("the token of {name:?} went from {previous} to {token}"),
        )
    }
}

struct Contender<L> {
    client: L,
    caller_index: usize,
    table: Rc<LockTable>,
    lock_indexes: Vec<usize>,
    names: Vec<String>,
    tokens: Vec<i64>,
}

impl<L: LockClient> Caller for Contender<L> {
    async fn run_step(&mut self) -> Result<u64, Failure> {
        let LockTable { names, locks } = &*self.table;
        self.lock_indexes.clear();
        self.lock_indexes.extend(names.select_indexes(self.caller_index));
        self.names.resize(self.lock_indexes.len(), String::new());
        self.lock_indexes
            .iter()
            .zip(&mut self.names)
            .for_each(|(&index, name)| names.write_name(index, name));
        self.tokens.clear();
        self.client.acquire(&self.names, &mut self.tokens).await?;

        let mut result = Ok(());
        for (position, &index) in self.lock_indexes.iter().enumerate() {
            let untracked = LockState::default();
            let token = self.tokens.get(position).copied();
            let state = locks.get(index).unwrap_or(&untracked);
            result = result.and(state.record_grant(&self.names[position], self.client.permits(), token));
        }
        // Yield while holding the locks, so that other callers can receive a conflicting grant.
        tokio::task::yield_now().await;
        for state in self.lock_indexes.iter().filter_map(|&index| locks.get(index)) {
            state.holders.update(|holders| holders - 1);
        }
        result.and(self.client.release().await).map(|()| 1)
    }
}
