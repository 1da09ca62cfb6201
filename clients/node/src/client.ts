import { addAbortListener } from "node:events";
import type { ServiceError } from "@grpc/grpc-js";
import { LockusherError } from "./errors.js";
import { Lease, type LockOptions } from "./lease.js";
import { REELECTION_REASONS, retryCall, sleepBeforeRetry } from "./retry.js";
import { StockMethods, type PageOptions } from "./stock-methods.js";
import { lock } from "./stubs.js";
import { decodeError, type CallOptions } from "./transport.js";

const service = lock.LockServiceService;

type Work<Result> = (lease: Lease) => Result | Promise<Result>;

/** A connection to a sidecar. It batches concurrent stock calls. */
export class Client extends StockMethods implements Disposable {
  /** Closes the connection, which ends its leases. */
  close(): void {
    this.transport.close();
  }

  [Symbol.dispose](): void {
    this.close();
  }

  /** Acquires one lock, or several atomically, for `await using`. The work must stop when `lease.signal` aborts. */
  async lock(name: string | readonly string[], options: LockOptions = {}): Promise<Lease> {
    const { transport } = this;
    // A failed Hold leaves no lease, but the `minHoldMs` of a grant whose response was lost would block a retry.
    const policy = { kind: options.minHoldMs ? "unrepeatable-lock" : "read", signal: options.signal } as const;
    const lease = await retryCall(transport, policy, () => Lease.acquire(transport, name, options));
    try {
      lease.check();
    } catch (error) {
      await lease.release();
      throw error;
    }
    return lease;
  }

  /** Runs `work` under a lock, and releases it when `work` settles. Throws `LeaseLostError` if the lease was lost. */
  async withLock<Result>(name: string | readonly string[], work: Work<Result>, options?: LockOptions): Promise<Result> {
    await using lease = await this.lock(name, options);
    try {
      const result = await work(lease);
      lease.check();
      return result;
    } catch (error) {
      // Node's APIs wrap the signal's reason in an AbortError.
      const isAbort = lease.signal.aborted && error instanceof Error && error.name === "AbortError";
      throw isAbort ? lease.signal.reason : error;
    }
  }

  /** Runs `work` under the lock `name`, and again after each loss, until it ends as the leader. */
  async runAsLeader<Result>(
    name: string,
    work: Work<Result>,
    options: Pick<LockOptions, "owner" | "signal"> = {},
  ): Promise<Result> {
    for (;;) {
      let isLeader = false;
      const runTerm = async (lease: Lease) => {
        try {
          return await work(lease);
        } finally {
          isLeader = lease.remainingMs > 0;
        }
      };
      try {
        return await this.withLock(name, runTerm, options);
      } catch (error) {
        if (isLeader || !(error instanceof LockusherError && REELECTION_REASONS.has(error.reason))) throw error;
      }
      await sleepBeforeRetry(1, options.signal);
      options.signal?.throwIfAborted();
    }
  }

  /** Yields a lock's holders now and after each change. */
  async *watchLock(name: string, { signal }: CallOptions = {}): AsyncGenerator<lock.WatchLockResponse> {
    const stream = this.transport.openStream(service.watchLock, { name });
    const abortListener = signal && addAbortListener(signal, () => stream.cancel());
    try {
      yield* stream;
    } catch (error) {
      signal?.throwIfAborted();
      throw decodeError(error as ServiceError);
    } finally {
      abortListener?.[Symbol.dispose]();
      stream.cancel();
    }
  }

  /** Returns a lock's holders and queue. */
  async inspectLock(name: string, { signal }: CallOptions = {}) {
    return this.runCall(service.inspectLock, { name }, "read", signal);
  }

  /** Iterates over the locks that are in use. */
  async *listLocks(prefix = "", { pageSize = 0, signal }: PageOptions = {}) {
    for await (const page of this.iteratePages(service.listLocks, { prefix, pageSize, pageToken: "" }, signal)) {
      yield* page.locks;
    }
  }

  /** Revokes the lease of the holder that has `fencingToken`. */
  async forceRelease(
    name: string,
    fencingToken: bigint,
    { reason = "", requester = "", signal }: CallOptions & { reason?: string; requester?: string } = {},
  ) {
    return this.runCall(service.forceRelease, { name, fencingToken, reason, requester }, "unrepeatable", signal);
  }
}
