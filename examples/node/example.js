// Sells a book, then works under a lock.
//
//   examples/node/build && node examples/node/example.js [STEPS]

import { setTimeout as sleep } from "node:timers/promises";
import { Client } from "lockusher";

const stepCount = Number(process.argv[2] ?? 3);

using client = new Client();
const sale = await client.decrStock("book", 1);
console.log(`sold a book, ${sale.remaining} left`);

await client.withLock("report", async ({ fencingToken, signal }) => {
  for (let step = 1; step <= stepCount; step++) {
    console.log(`step ${step} with token ${fencingToken}`);
    await sleep(100, undefined, { signal }); // Your work. Send the token with each write.
  }
});
