// Node client for examples/timing.

import { randomUUID } from "node:crypto";
import { promisify } from "node:util";
import { locks, stock } from "./stubs.js";

const decrStock = promisify(stock.decrStock).bind(stock);
const acquire = promisify(locks.acquire).bind(locks);
const release = promisify(locks.release).bind(locks);
const calls = {
  sale: () => decrStock({ stockId: "timing", quantity: 1, requestId: randomUUID() }),
  lock: async () => release({ leaseId: (await acquire({ name: "timing" })).lease.leaseId }),
};

async function measure(call, callers) {
  const start = performance.now();
  const end = start + 1000 * Number(process.argv[2]);
  const times = [];
  const repeat = async () => {
    do {
      const sent = performance.now();
      await call();
      times.push(performance.now() - sent);
    } while (performance.now() < end);
  };
  await Promise.all(Array.from({ length: callers }, repeat));
  const rate = (1000 * times.length) / (performance.now() - start);
  times.sort((a, b) => a - b);
  const percentile = (fraction) => times[Math.floor(times.length * fraction)].toFixed(2);
  return `${rate.toFixed(0)} ${percentile(0.5)} ${percentile(0.99)}`;
}

for (const [name, call] of Object.entries(calls)) {
  for (const callers of [1, 100]) {
    await measure(call, callers); // Warms up.
    console.log(`node ${name} ${callers} ${await measure(call, callers)}`);
  }
}
