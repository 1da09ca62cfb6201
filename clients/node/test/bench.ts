// Measures the Node client. Started by scenarios/bench.py, which summarizes the rounds.

import { randomUUID } from "node:crypto";
import { credentials, Metadata } from "@grpc/grpc-js";
import { Client, stockProto } from "lockusher";

type Sell = () => Promise<unknown>;

const [address, warmupSeconds, roundSeconds, roundCount] = process.argv.slice(2);
using client = new Client(address);
const stub = new stockProto.StockServiceClient(address, credentials.createInsecure(), { "grpc.enable_http_proxy": 0 });

function sellThroughStub() {
  const request = stockProto.DecrStockRequest.fromPartial({ stockId: "hat", quantity: 1, requestId: randomUUID() });
  return new Promise((resolve, reject) => {
    const options = { deadline: Date.now() + 15_000 };
    stub.decrStock(request, new Metadata(), options, (error, sale) => (error ? reject(error) : resolve(sale)));
  });
}

async function measureRate(sell: Sell, callerCount: number, seconds: number) {
  const startTime = performance.now();
  let saleCount = 0;
  const runCaller = async () => {
    for (; performance.now() < startTime + seconds * 1000; saleCount++) await sell();
  };
  await Promise.all(Array.from({ length: callerCount }, runCaller));
  return (saleCount * 1000) / (performance.now() - startTime);
}

const sellFunctions = [sellThroughStub, () => client.decrStock("hat", 1)];
// 100 callers run first, because they get the code compiled sooner.
for (const callerCount of [100, 1]) {
  for (const sell of sellFunctions) await measureRate(sell, callerCount, Number(warmupSeconds));
  const rates: number[][] = [[], []];
  for (let round = 0; round < Number(roundCount); round++) {
    for (const index of round % 2 ? [1, 0] : [0, 1]) {
      rates[index].push(await measureRate(sellFunctions[index], callerCount, Number(roundSeconds)));
    }
  }
  console.log(JSON.stringify([callerCount, ...rates]));
}
stub.close();
