//! The kinds of faults, and their random schedule. A round has at most one fault of each group, and they overlap.

use std::{fmt, time::Duration};

use rand::{RngExt, rngs::StdRng, seq::SliceRandom};
use strum::VariantArray;

use self::FaultKind::*;
use super::{
    deployment::{LONG_LIVED_SIDECAR, SESSION_TIMEOUT, SIDECAR_COUNT},
    random::random_millis,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum FaultGroup {
    Sidecar,
    ZooKeeper,
    DurableRedis,
    LossyRedis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum FaultKind {
    KillSidecar,
    TerminateSidecar,
    PauseSidecar,
    BlackholeSidecarConnections,
    CutSidecarConnections,
    DelaySidecarRequests,
    DropSidecarResponses,

    KillLeader,
    KillFollower,
    KillQuorum,
    PauseLeader,
    PauseFollower,
    IsolateLeader,
    IsolateFollower,

    KillPrimary,
    PausePrimary,
    BlackholePrimary,
    CutReplicationAndKillPrimary,
    FailOver,
    KillReplica,
    KillSentinel,
    DelayBatches,
    DropBatchReplies,

    CrashToSnapshot,
    TerminateAndCrashToSnapshot,
    PromoteLaggingReplica,
    TerminateAndPromoteLaggingReplica,
    RestartCleanly,
    PromoteSyncedReplica,
}

impl FaultKind {
    pub fn get_group(self) -> FaultGroup {
        match self {
            KillSidecar
            | TerminateSidecar
            | PauseSidecar
            | BlackholeSidecarConnections
            | CutSidecarConnections
            | DelaySidecarRequests
            | DropSidecarResponses => FaultGroup::Sidecar,
            KillLeader | KillFollower | KillQuorum | PauseLeader | PauseFollower | IsolateLeader
            | IsolateFollower => FaultGroup::ZooKeeper,
            KillPrimary
            | PausePrimary
            | BlackholePrimary
            | CutReplicationAndKillPrimary
            | FailOver
            | KillReplica
            | KillSentinel
            | DelayBatches
            | DropBatchReplies => FaultGroup::DurableRedis,
            CrashToSnapshot
            | TerminateAndCrashToSnapshot
            | PromoteLaggingReplica
            | TerminateAndPromoteLaggingReplica
            | RestartCleanly
            | PromoteSyncedReplica => FaultGroup::LossyRedis,
        }
    }

    /// Whether the durable Redis may fail over, and so drop an unacknowledged write that a read has returned.
    pub fn may_change_primary(self) -> bool {
        self.get_group() == FaultGroup::DurableRedis
            && !matches!(self, KillSentinel | DelayBatches | DropBatchReplies)
    }

    pub fn loses_writes(self) -> bool {
        self.get_group() == FaultGroup::LossyRedis && !matches!(self, RestartCleanly | PromoteSyncedReplica)
    }
}

#[derive(Clone, Debug)]
pub struct InjectedFault {
    pub kind: FaultKind,
    /// The index of a sidecar or a Sentinel, or modulo 2 of a follower.
    pub target: usize,
    pub delay: Duration,
    pub duration: Duration,
}

impl fmt::Display for InjectedFault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.kind.into())?;
        if self.kind.get_group() == FaultGroup::Sidecar {
            write!(formatter, " {}", self.target)?;
        }
        match self.kind {
            TerminateSidecar | FailOver | CutReplicationAndKillPrimary => Ok(()),
            _ => write!(formatter, " for {:.1?}", self.duration),
        }
    }
}

/// Schedules every kind of a group before it repeats one. The first round always loses writes.
pub struct FaultSchedule {
    rng: StdRng,
    /// The kinds that each group has not yet used in its current cycle.
    unused_kinds: [Vec<FaultKind>; FaultGroup::VARIANTS.len()],
    is_first_round: bool,
}

impl FaultSchedule {
    pub fn new(rng: StdRng) -> Self {
        Self { rng, unused_kinds: Default::default(), is_first_round: true }
    }

    pub fn generate_round(&mut self) -> Vec<InjectedFault> {
        let group_mask = self.rng.random_range(1..1_u8 << FaultGroup::VARIANTS.len());
        let mut faults = Vec::new();
        for &group in FaultGroup::VARIANTS {
            let must_lose_writes = self.is_first_round && group == FaultGroup::LossyRedis;
            if must_lose_writes || group_mask >> group as u8 & 1 == 1 {
                faults.push(self.generate_fault(group, must_lose_writes));
            }
        }
        self.is_first_round = false;
        faults
    }

    fn generate_fault(&mut self, group: FaultGroup, must_lose_writes: bool) -> InjectedFault {
        let (rng, kinds) = (&mut self.rng, &mut self.unused_kinds[group as usize]);
        if kinds.is_empty() {
            kinds.extend(FaultKind::VARIANTS.iter().filter(|kind| kind.get_group() == group));
            kinds.shuffle(rng);
        }
        let index = kinds.iter().position(|kind| !must_lose_writes || kind.loses_writes());
        let kind = kinds.remove(index.expect("a new cycle has every kind of the group"));
        let min_target =
            if matches!(kind, KillSidecar | TerminateSidecar) { LONG_LIVED_SIDECAR + 1 } else { 0 };
        InjectedFault {
            kind,
            target: rng.random_range(min_target..SIDECAR_COUNT),
            delay: random_millis(rng, 0..1000),
            duration: SESSION_TIMEOUT.mul_f64(rng.random_range(0.1..2.0)),
        }
    }
}
