//! Forwards one connection through the proxy.

use std::net::SocketAddr;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
};

use super::{
    fault::{Direction, FaultState, ForwardingMode},
    pattern::MAX_PATTERN_BYTES,
    state::SharedState,
};

/// At this number of buffered bytes the proxy stops reading, which applies backpressure to the sender.
const MAX_HELD_BYTES: usize = 64 << 20;

pub(super) async fn forward_connection(
    mut client: TcpStream,
    target: SocketAddr,
    faults_sender: watch::Sender<FaultState>,
    mut fault_receiver: watch::Receiver<FaultState>,
    shared: SharedState,
) -> std::io::Result<()> {
    let forward_both_directions = async {
        let mut server = TcpStream::connect(target).await?;
        shared.lock().last_source = Some(server.local_addr()?);
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        tokio::join!(
            forward_direction(Direction::Requests, from_client, to_server, &faults_sender, &shared),
            forward_direction(Direction::Responses, from_server, to_client, &faults_sender, &shared),
        );
        Ok(())
    };
    tokio::select! {
        biased;
        _ = fault_receiver.wait_for(|faults| faults.cut) => Ok(()),
        result = forward_both_directions => result,
    }
}

async fn forward_direction(
    direction: Direction,
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    faults_sender: &watch::Sender<FaultState>,
    shared: &SharedState,
) {
    let mut changes = faults_sender.subscribe();
    let (mut pending, mut recent) = (Vec::with_capacity(16 << 10), Vec::new());
    let mut is_eof = false;
    loop {
        let faults = *changes.borrow_and_update();
        let mode = faults.modes[direction as usize];
        if faults.cut {
            return;
        }
        if faults.is_half_closed && direction == Direction::Responses {
            let _ = to.shutdown().await;
        } else if matches!(mode, ForwardingMode::Pass | ForwardingMode::Delay(_)) {
            if let ForwardingMode::Delay(delay) = mode {
                tokio::time::sleep(delay).await;
            }
            // If the receiver has closed, the other direction propagates the close.
            let _ = to.write_all(&pending).await;
        }
        if mode != ForwardingMode::Hold {
            pending.clear();
            if is_eof || faults.is_half_closed && direction == Direction::Requests {
                let _ = to.shutdown().await;
                return;
            }
        }
        let read_count = tokio::select! {
            read = from.read_buf(&mut pending), if !is_eof && pending.len() < MAX_HELD_BYTES => read.unwrap_or(0),
            _ = changes.changed() => continue,
        };
        is_eof = read_count == 0;
        if let Some((old, new)) = &shared.lock().rewrite
            && let Some(start) = pending.windows(old.len()).position(|window| window == old.as_bytes())
        {
            pending[start..][..new.len()].copy_from_slice(new.as_bytes());
        }
        recent.drain(..recent.len().saturating_sub(MAX_PATTERN_BYTES));
        recent.extend_from_slice(&pending[pending.len() - read_count..]);
        for pattern in &mut shared.lock().patterns {
            if let Some(fault) = pattern.scan(direction, &recent, read_count) {
                faults_sender.send_modify(|faults| faults.apply(fault));
            }
        }
    }
}
