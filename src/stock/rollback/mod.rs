//! Detects that Redis has lost acknowledged writes, so that their units are not sold again.
//!
//! The sidecar keeps a checkpoint of its last acknowledged batch in each slot, and saves it in ZooKeeper.
//! After a restart or a promotion, no slot takes writes until the checkpoints have been compared with it.

mod checkpoints;
mod recovery;
mod verifier;

pub(super) use checkpoints::{Checkpoint, Checkpoints};
pub(super) use recovery::{accept_rollback, watch_recounts};
pub(super) use verifier::Verifier;
