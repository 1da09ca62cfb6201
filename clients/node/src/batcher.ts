// Combines the stock calls of one event loop iteration into BatchStock calls.

import { addAbortListener } from "node:events";
import { InvalidArgumentError, LockBusyError, LockusherError, SidecarUnavailableError } from "./errors.js";
import { stock } from "./stubs.js";
import { createError, type Transport } from "./transport.js";

// The sidecar schedules a larger batch as bulk work.
const MAX_BATCH_SIZE = 100;
const TRY_ONCE = { seconds: 0, nanos: 0 };

export type BatchField = keyof stock.StockOperation;

interface Entry {
  field: BatchField;
  request: object;
  signal?: AbortSignal;
  /** Takes the response, or undefined if the call must be sent by itself. */
  resolve(response: unknown): void;
  reject(error: unknown): void;
}

/**
 * A batch responds only when all its operations have, so each tries its item's lock once.
 * An operation that finds the lock busy then waits in a call of its own. No batch waits for another.
 */
export class Batcher {
  readonly #transport: Transport;
  readonly #blockedItems = new Map<string, number>();
  #queue: Entry[] = [];
  #pendingCount = 0;

  constructor(transport: Transport) {
    this.#transport = transport;
  }

  async sendCall<Response>(
    field: BatchField,
    request: { stockId: string; leaseId?: string },
    sendAlone: () => Promise<Response>,
    signal?: AbortSignal,
  ): Promise<Response> {
    if (request.leaseId || this.#blockedItems.has(request.stockId)) return sendAlone();
    if (this.#queue.length === 0) {
      // An idle client sends in this tick. A busy one also collects the calls of this iteration's other I/O events.
      const schedule = this.#pendingCount === 0 ? process.nextTick : setImmediate;
      schedule(() => this.#flushQueue());
    }
    const { promise, resolve, reject } = Promise.withResolvers();
    this.#queue.push({ field, request, signal, resolve, reject });
    // The batch continues for the other calls.
    const abortListener = signal && addAbortListener(signal, () => reject(new SidecarUnavailableError("cancelled")));
    let isBatched = true;
    this.#pendingCount++;
    try {
      const response = await promise;
      if (response) return response as Response;
      isBatched = false;
      return await sendAlone();
    } catch (error) {
      if (!(isBatched && error instanceof LockBusyError)) throw error;
      this.#addBlockedCount(request.stockId, 1);
      return sendAlone().finally(() => this.#addBlockedCount(request.stockId, -1));
    } finally {
      this.#pendingCount--;
      abortListener?.[Symbol.dispose]();
    }
  }

  #addBlockedCount(stockId: string, delta: number): void {
    const count = (this.#blockedItems.get(stockId) ?? 0) + delta;
    if (count) this.#blockedItems.set(stockId, count);
    else this.#blockedItems.delete(stockId);
  }

  #flushQueue(): void {
    const entries = this.#queue.filter(({ signal }) => !signal?.aborted);
    this.#queue = [];
    if (entries.length === 1) return entries[0].resolve(undefined);
    for (let start = 0; start < entries.length; start += MAX_BATCH_SIZE) {
      void this.#sendBatch(entries.slice(start, start + MAX_BATCH_SIZE));
    }
  }

  async #sendBatch(entries: Entry[]): Promise<void> {
    const operations = entries.map(({ field, request }) => ({ [field]: { ...request, wait: TRY_ONCE } }));
    try {
      const { results } = await this.#transport.sendRequest(stock.StockServiceService.batchStock, { operations });
      entries.forEach(({ field, resolve, reject }, index) => {
        const { refusal } = results[index];
        if (refusal) reject(createError(refusal.reason, refusal.message, refusal.metadata));
        else resolve(results[index][field]);
      });
    } catch (error) {
      for (const { resolve, reject } of entries) {
        // One oversized or unencodable operation fails the whole batch, and must not fail the other calls.
        if (error instanceof InvalidArgumentError) resolve(undefined);
        // Each call gets a copy, for its own request id.
        else reject(error instanceof LockusherError ? createError(error.reason, error.message, error.details) : error);
      }
    }
  }
}
