//! Injects the faults.

use tokio::time::sleep;

use super::{
    deployment::{BUSY_SIDECAR, Deployment, Pod},
    history::LossyRestart,
    run::ChaosRun,
    schedule::{FaultGroup, FaultKind::*, InjectedFault},
};
use crate::{
    servers::{Direction, Fault, Process, Proxy},
    support::wait_until,
};

/// What a sidecar logs if ZooKeeper does not store its checkpoint during the drain.
const UNSAVED_CHECKPOINT_LOG: &str = "exiting without saving the stock checkpoints";

impl InjectedFault {
    /// Injects the fault, and returns after removing it.
    pub async fn inject(&self, run: &ChaosRun) {
        let deployment = &run.deployment;
        // The roles are read before the delay, while no other fault has started.
        let (leader, primary) =
            (deployment.ensemble.wait_for_leader().await.unwrap(), deployment.redis.wait_for_primary().await);
        sleep(self.delay).await;
        match self.kind.get_group() {
            FaultGroup::Sidecar => self.inject_into_sidecar(&deployment.pods[self.target]).await,
            FaultGroup::ZooKeeper => self.inject_into_zookeeper(deployment, leader).await,
            FaultGroup::DurableRedis => self.inject_into_durable_redis(deployment, primary).await,
            FaultGroup::LossyRedis => self.inject_into_lossy_redis(run).await,
        }
    }

    async fn inject_into_sidecar(&self, pod: &Pod) {
        pod.assert_running();
        match self.kind {
            KillSidecar => self.kill_and_restart(&[&pod.sidecar]).await,
            TerminateSidecar => {
                pod.terminate().await;
                pod.sidecar.respawn().unwrap();
            }
            PauseSidecar => self.pause_and_resume(&pod.sidecar).await,
            BlackholeSidecarConnections => {
                self.inject_and_heal(&pod.zookeeper_proxies, Fault::Blackhole).await
            }
            CutSidecarConnections => self.inject_and_heal(&pod.zookeeper_proxies, Fault::Cut).await,
            DelaySidecarRequests => {
                self.inject_and_heal(&pod.zookeeper_proxies, Fault::Hold(Direction::Requests)).await
            }
            _ => self.inject_and_heal(&pod.zookeeper_proxies, Fault::DropResponses).await,
        }
    }

    async fn inject_into_zookeeper(&self, deployment: &Deployment, leader: usize) {
        let servers = &deployment.ensemble.servers;
        let follower = (leader + 1 + self.target % 2) % servers.len();
        let target =
            if matches!(self.kind, KillLeader | PauseLeader | IsolateLeader) { leader } else { follower };
        match self.kind {
            KillLeader | KillFollower => self.kill_and_restart(&[&servers[target]]).await,
            KillQuorum => self.kill_and_restart(&[&servers[leader], &servers[follower]]).await,
            PauseLeader | PauseFollower => self.pause_and_resume(&servers[target]).await,
            _ => {
                deployment.ensemble.isolate(target);
                sleep(self.duration).await;
                deployment.ensemble.heal();
            }
        }
    }

    async fn inject_into_durable_redis(&self, Deployment { redis, .. }: &Deployment, primary: usize) {
        let (server, proxy) = (&redis.servers()[primary], &redis.proxies[primary]);
        match self.kind {
            KillPrimary => self.kill_and_restart(&[server]).await,
            PausePrimary => self.pause_and_resume(server).await,
            BlackholePrimary => self.inject_and_heal(std::slice::from_ref(proxy), Fault::Blackhole).await,
            CutReplicationAndKillPrimary => {
                proxy.on_request("REPLCONF", Fault::DropResponses).wait_for_match().await.unwrap();
                sleep(self.duration / 4).await;
                server.kill();
                proxy.heal();
                // If it restarted before the promotion, it would remain the primary and keep its unreplicated
                // writes.
                redis.wait_for_promotion(1 - primary).await;
                server.respawn().unwrap();
            }
            FailOver => {
                redis.request_failover().await;
                redis.wait_for_promotion(1 - primary).await;
            }
            KillReplica => self.kill_and_restart(&[&redis.servers()[1 - primary]]).await,
            KillSentinel => {
                redis.sentinels()[self.target].kill();
                sleep(self.duration).await;
                redis.restart_sentinel(self.target).await;
            }
            // These affect one connection: the next on which a sidecar calls the script.
            _ => {
                let fault = if self.kind == DelayBatches {
                    Fault::Hold(Direction::Requests)
                } else {
                    Fault::DropResponses
                };
                proxy.on_request("EVALSHA", fault).wait_for_match().await.unwrap();
                sleep(self.duration).await;
                proxy.heal();
            }
        }
    }

    async fn inject_into_lossy_redis(&self, run: &ChaosRun) {
        let (redis, busy_pod) = (&run.deployment.lossy_redis, &run.deployment.lossy_pods[BUSY_SIDECAR]);
        let is_failover = matches!(
            self.kind,
            PromoteLaggingReplica | TerminateAndPromoteLaggingReplica | PromoteSyncedReplica
        );
        let terminates_sidecar =
            matches!(self.kind, TerminateAndCrashToSnapshot | TerminateAndPromoteLaggingReplica);
        let replica = if is_failover { Some(redis.start_replica().await) } else { None };

        let (mut loses_writes_after, mut unsaved_sidecar) = (None, None);
        if self.kind.loses_writes() {
            match &replica {
                Some(replica) => replica.stop_replication(),
                None => redis.save_snapshot().await,
            }
            let cutoff = *loses_writes_after.insert(run.now());
            wait_until("a sale that the next primary will lack", async || {
                run.borrow_history().lossy_sales.iter().any(|sale| sale.is_sold() && sale.sent_at >= cutoff)
            })
            .await;
            // Up to 1 s, so that a checkpoint of a lost write is only sometimes saved already.
            sleep(self.duration / 8).await;
        }
        if terminates_sidecar {
            busy_pod.terminate().await;
            unsaved_sidecar = busy_pod.sidecar.log().contains(UNSAVED_CHECKPOINT_LOG).then_some(BUSY_SIDECAR);
        }
        let generation = *run.lossy_generation.read().await;
        if self.kind.loses_writes() {
            redis.kill_primary().await;
        } else {
            redis.shut_down_primary().await;
        }
        let stopped_at = run.now();
        sleep(self.duration / 4).await;

        let restart = LossyRestart {
            generation,
            loses_writes_after,
            stopped_at,
            restarted_at: run.now(),
            unsaved_sidecar,
        };
        run.borrow_history().lossy_restarts.push(restart);
        match replica {
            Some(replica) => redis.promote_replica(replica).await,
            None => redis.restart_primary().await,
        }
        run.lossy_redis_restarted.notify_one();
        if terminates_sidecar {
            busy_pod.sidecar.respawn().unwrap();
        }
    }

    async fn kill_and_restart(&self, processes: &[&Process]) {
        processes.iter().for_each(|process| process.kill());
        sleep(self.duration).await;
        processes.iter().for_each(|process| process.respawn().unwrap());
    }

    async fn pause_and_resume(&self, process: &Process) {
        process.pause();
        sleep(self.duration).await;
        process.resume();
    }

    async fn inject_and_heal(&self, proxies: &[Proxy], fault: Fault) {
        proxies.iter().for_each(|proxy| proxy.inject(fault));
        sleep(self.duration).await;
        proxies.iter().for_each(Proxy::heal);
    }
}
