//! The alternatives to lockusher, and upper bounds on its throughput.

pub mod baselines;
pub mod curator;
pub mod etcd;
pub mod redis;
