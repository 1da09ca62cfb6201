import { toDuration, toMilliseconds } from "./duration.js";
import { InvalidArgumentError, LeaseLostError, SidecarUnavailableError } from "./errors.js";
import { lock } from "./stubs.js";
import { decodeError, type Transport } from "./transport.js";

// The part of the ttl that the work has to stop in, before the lease can end.
const STOP_MARGIN_FRACTION = 0.2;
// If a re-entry's response is lost, nobody releases its lease, which keeps the lock for this long.
const REENTRY_TTL = toDuration(50, BigInt);
const RELEASE_TIMEOUT_MS = 2000;
const service = lock.LockServiceService;

export interface LockOptions {
  /** Default: no limit. Zero tries once. */
  waitMs?: number;
  shared?: boolean;
  permits?: number;
  owner?: string;
  minHoldMs?: number;
  maxHoldMs?: number;
  /** Re-enters a lock that this lease holds. */
  parent?: Lease;
  /** Cancels the wait. After the grant it aborts `lease.signal`, and the lock is held until its release. */
  signal?: AbortSignal;
}

/** The deadline of a Hold stream, on the monotonic clock. A loss is permanent. */
class LeaseTracker {
  readonly #controller = new AbortController();
  readonly signal = this.#controller.signal;
  readonly #startTime = performance.now();
  #name = "";
  #deadline = 0;
  #stopMarginMs = 0;
  #timer?: NodeJS.Timeout;

  getRemainingMs(): number {
    const remainingMs = this.#deadline - performance.now();
    if (remainingMs <= 0) this.#expireLease();
    return this.signal.aborted ? 0 : remainingMs;
  }

  setDeadline(grant: lock.Lease): void {
    if (this.signal.aborted) return;
    const ttlMs = toMilliseconds(grant.ttl);
    this.#name = grant.name;
    this.#stopMarginMs = Math.max(this.#stopMarginMs, ttlMs * STOP_MARGIN_FRACTION);
    // A sidecar whose clock is faster reports more than has elapsed here.
    const ttlStartTime = Math.min(this.#startTime + toMilliseconds(grant.elapsed), performance.now());
    this.#deadline = ttlStartTime + ttlMs - this.#stopMarginMs;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#expireLease(), Math.max(this.#deadline - performance.now(), 0));
  }

  markLost(cause: string): void {
    clearTimeout(this.#timer);
    if (this.signal.aborted) return;
    this.#controller.abort(new LeaseLostError(`the lease on "${this.#name}" is lost: ${cause}`, { name: this.#name }));
  }

  #expireLease(): void {
    this.markLost("no renewal arrived before its deadline");
  }
}

/** A held lock. */
export class Lease implements AsyncDisposable {
  readonly leaseId: string;
  readonly name: string;
  readonly fencingToken: bigint;
  readonly fencingTokens: Record<string, bigint>;
  /** Aborted when the work must stop. */
  readonly signal: AbortSignal;
  readonly #tracker: LeaseTracker;
  readonly #release: () => Promise<void>;
  #releasePromise?: Promise<void>;

  private constructor(grant: lock.Lease, tracker: LeaseTracker, release: () => Promise<void>, signal?: AbortSignal) {
    this.leaseId = grant.leaseId;
    this.name = grant.name;
    this.fencingToken = grant.fencingToken;
    this.fencingTokens = { [grant.name]: grant.fencingToken, ...grant.fencingTokens };
    this.signal = signal ? AbortSignal.any([tracker.signal, signal]) : tracker.signal;
    this.#tracker = tracker;
    this.#release = release;
  }

  /** The time until the work must stop, unless a renewal arrives. Zero after a loss. */
  get remainingMs(): number {
    return this.#tracker.getRemainingMs();
  }

  /** Throws the reason of `signal` if the work must stop. It reads the clock, so it detects a blocked event loop. */
  check(): void {
    this.#tracker.getRemainingMs();
    this.signal.throwIfAborted();
  }

  /** Releases the lock. It is idempotent, and never throws. */
  release(): Promise<void> {
    return (this.#releasePromise ??= this.#release());
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.release();
  }

  /** @internal Makes one attempt to acquire the lock. */
  static async acquire(transport: Transport, name: string | readonly string[], options: LockOptions): Promise<Lease> {
    const { parent, signal, waitMs } = options;
    const request = lock.HoldRequest.fromPartial({
      ...(typeof name === "string" ? { name } : { names: [...name] }),
      mode: options.shared ? lock.LockMode.LOCK_MODE_SHARED : lock.LockMode.LOCK_MODE_EXCLUSIVE,
      permits: options.permits,
      owner: options.owner,
      wait: toDuration(waitMs, BigInt),
      minHold: toDuration(options.minHoldMs, BigInt),
      maxHold: toDuration(options.maxHoldMs, BigInt),
    });
    if (parent) return parent.#reenterLock(transport, request, signal);

    const tracker = new LeaseTracker();
    const stream = transport.openStream(service.hold, request);
    const { promise, resolve, reject } = Promise.withResolvers<lock.Lease>();
    const handleEnd = (error: Error) => {
      reject(error);
      tracker.markLost(error.message);
    };
    stream.on("data", ({ lease }) => {
      tracker.setDeadline(lease);
      resolve(lease);
    });
    stream.on("status", (status) => handleEnd(decodeError(status)));
    const handleAbort = () => reject(signal?.reason);
    signal?.addEventListener("abort", handleAbort);
    const handleTimeout = () => reject(new SidecarUnavailableError(`no response to Hold after waitMs (${waitMs})`));
    const timer = waitMs === undefined ? undefined : setTimeout(handleTimeout, waitMs + transport.timeoutMs);
    try {
      const grant = await promise;
      // A loss leaves the stream open: cancelling it would free the lock before the work has stopped.
      const release = async () => {
        tracker.markLost("it was released");
        await releaseLease(transport, grant.leaseId);
        stream.cancel();
      };
      return new Lease(grant, tracker, release, signal);
    } catch (error) {
      stream.cancel();
      throw error;
    } finally {
      clearTimeout(timer);
      signal?.removeEventListener("abort", handleAbort);
    }
  }

  /** The sidecar verifies that this lease covers `hold`. The nested lease then shares this one's stream. */
  async #reenterLock(transport: Transport, hold: lock.HoldRequest, signal?: AbortSignal): Promise<Lease> {
    if (hold.minHold || hold.maxHold) {
      throw new InvalidArgumentError("minHoldMs and maxHoldMs can't be combined with parent");
    }
    const request = lock.AcquireRequest.fromPartial({ ...hold, ttl: REENTRY_TTL, parentLeaseId: this.leaseId });
    const grant = (await transport.sendRequest(service.acquire, request, undefined, signal)).lease as lock.Lease;
    await releaseLease(transport, grant.leaseId);
    const signals = AbortSignal.any(signal ? [this.signal, signal] : [this.signal]);
    return new Lease({ ...grant, leaseId: this.leaseId }, this.#tracker, async () => {}, signals);
  }
}

async function releaseLease(transport: Transport, leaseId: string): Promise<void> {
  // If this fails, the end of the stream releases the lock.
  await transport.sendRequest(service.release, { leaseId }, RELEASE_TIMEOUT_MS).catch(() => {});
}
