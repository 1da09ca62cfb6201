//! Goodput at ten times the peak rate.
//!
//! The load is large carts, because the generator can send them much faster than a sidecar can apply them.

use anyhow::{Result, ensure};
use bytes::{Buf, BufMut};
use lockusher::{
    cli::bench::{client::RpcClient, rpc::Rpc, stock::run_stock_workload, workload::WorkloadSpec},
    proto::{DecrStockRequest, DecrStockResponse},
};
use prost::{
    DecodeError, Message,
    encoding::{DecodeContext, WireType},
};

use crate::{
    environment::BenchEnvironment,
    isolation::{build_cart, list_names},
    measurements::Measurement,
    open_loop::{OpenLoopResult, run_open_loop},
    results::Sample,
    shop::create_catalog,
};

const OVERLOAD_FACTOR: f64 = 10.0;

/// A `DecrStockRequest` in its wire format. Encoding each cart's lines would take CPU time from the servers.
#[derive(Clone)]
struct EncodedCart(Vec<u8>);

impl Rpc for EncodedCart {
    const PATH: &str = DecrStockRequest::PATH;
    type Response = DecrStockResponse;
}

impl Message for EncodedCart {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        buffer.put_slice(&self.0);
    }

    fn merge_field(
        &mut self,
        _: u32,
        _: WireType,
        _: &mut impl Buf,
        _: DecodeContext,
    ) -> Result<(), DecodeError> {
        unreachable!("the client decodes no request")
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

pub async fn measure_goodput(environment: &BenchEnvironment, spec: &WorkloadSpec) -> Result<Sample> {
    let counters = create_catalog(environment, spec).await?;
    let sidecars = [environment.start_sidecar(&[], false).await?];
    let connectors = [sidecars[0].connector.clone()];
    let (control, expected_stock) = (environment.options.build_run_control(), &counters.expected_stock);
    let clients = RpcClient::connect_all(&connectors, spec.callers(), spec.protocol).await?;
    let peak = run_stock_workload(spec, clients, expected_stock, &control).await;
    ensure!(peak.rate > 0.0, "no cart succeeded in the closed loop: {:?}", peak.outcome);

    let (client, stock_ids) = (RpcClient::connect(&connectors[0]).await?, list_names(&expected_stock.names));
    let lines = DecrStockRequest { request_id: String::new(), ..build_cart(&stock_ids) }.encode_to_vec();
    let OpenLoopResult { report, sent_count } =
        run_open_loop(&client, peak.rate * OVERLOAD_FACTOR, control.duration, |mut client, _| {
            // Concatenated messages are merged, so this adds a new request id to the lines.
            let cart = EncodedCart([&lines[..], &build_cart([]).encode_to_vec()].concat());
            async move { Ok(client.call(&cart).await.map(drop)?) }
        })
        .await;
    for item in 0..stock_ids.len() {
        expected_stock.record_sent(item, -(sent_count as i64));
        expected_stock.record_applied(item, report.outcome.failures as i64 - sent_count as i64);
    }
    let measurements = vec![
        Measurement::new("peak rate", peak.rate, "a second"),
        Measurement::new("offered load", sent_count as f64 / report.seconds / peak.rate, "times the peak"),
        Measurement::new("goodput", report.rate / peak.rate * 100.0, "% of the peak"),
    ];
    Ok(Sample { measurements, ..Sample::of_sidecars(counters.verify(report).await?, &sidecars)? })
}
