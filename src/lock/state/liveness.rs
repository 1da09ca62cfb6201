//! A lower bound on the time at which the ZooKeeper session can expire.
//!
//! Only an acknowledged write shows that the leader still had the session, so the heartbeat is a write. A
//! follower reports client activity to the leader up to one tick late. An acknowledged heartbeat therefore
//! only shows that the leader has counted the previous heartbeat.

use std::time::{Duration, Instant};

const HEARTBEATS_PER_TIMEOUT: u32 = 10;

pub struct SessionLiveness {
    session_timeout: Duration,
    /// The send time of the last request that the leader is known to have counted as activity.
    confirmed_activity_at: Instant,
    last_heartbeat_sent_at: Instant,
    next_heartbeat_at: Instant,
}

impl SessionLiveness {
    pub fn new(session_timeout: Duration, requested_at: Instant, now: Instant) -> Self {
        Self {
            session_timeout,
            confirmed_activity_at: requested_at,
            last_heartbeat_sent_at: requested_at,
            next_heartbeat_at: now + session_timeout / HEARTBEATS_PER_TIMEOUT,
        }
    }

    pub fn is_alive_until(&self, time: Instant) -> bool {
        time <= self.confirmed_activity_at + self.session_timeout
    }

    pub fn next_heartbeat_at(&self) -> Instant {
        self.next_heartbeat_at
    }

    /// Ignores a heartbeat that was sent early, as a barrier: the previous one may not have been reported yet.
    pub fn handle_heartbeat_response(&mut self, sent_at: Instant, now: Instant) {
        if sent_at >= self.next_heartbeat_at {
            self.confirmed_activity_at = std::mem::replace(&mut self.last_heartbeat_sent_at, sent_at);
            self.next_heartbeat_at = now + self.session_timeout / HEARTBEATS_PER_TIMEOUT;
        }
    }
}
