import { setTimeout as sleep } from "node:timers/promises";
import { LockusherError, OutcomeUnknownError } from "./errors.js";
import type { Transport } from "./transport.js";

// After these, a write may have applied.
const AMBIGUOUS_REASONS = new Set(["SIDECAR_UNAVAILABLE", "REDIS_UNAVAILABLE", "OUTCOME_UNKNOWN"]);
const TRANSIENT_REASONS = new Set([...AMBIGUOUS_REASONS, "ZOOKEEPER_UNAVAILABLE", "SHUTTING_DOWN", "LIMIT_REACHED"]);
export const REELECTION_REASONS = new Set([...TRANSIENT_REASONS, "LEASE_LOST"]);
// These can precede the lookup of the request id, so they say nothing about an earlier attempt.
const INCONCLUSIVE_REASONS = new Set([
  ...TRANSIENT_REASONS,
  "LOCK_BUSY",
  "LEASE_LOST",
  "UNAUTHENTICATED",
  "ZOOKEEPER_DENIED",
  "INCOMPATIBLE_RECIPE",
  "PERMITS_MISMATCH",
  "TOKENS_EXHAUSTED",
  "STOCK_DISABLED",
  "STOCK_ROLLED_BACK",
  "STOCK_CORRUPT",
]);

/** An `unrepeatable` write or an `unrepeatable-lock` request is not retried after an attempt that may have applied. */
export type CallKind = "read" | "idempotent" | "unrepeatable" | "unrepeatable-lock";

/** Resolves early if `signal` aborts. */
export async function sleepBeforeRetry(attemptCount: number, signal?: AbortSignal): Promise<void> {
  const backoffMs = 100 * 2 ** Math.min(attemptCount - 1, 4) * (0.75 + Math.random() / 2);
  await sleep(backoffMs, undefined, { signal }).catch(() => {});
}

export async function retryCall<Result>(
  transport: Transport,
  { kind, requestId, signal }: { kind: CallKind; requestId?: string; signal?: AbortSignal },
  runAttempt: (isRetry: boolean) => Promise<Result>,
): Promise<Result> {
  signal?.throwIfAborted();
  const isWrite = kind === "idempotent" || kind === "unrepeatable";
  const isRepeatable = kind === "read" || kind === "idempotent";
  let mayHaveApplied = false;
  for (let attemptCount = 1; ; attemptCount++) {
    try {
      return await runAttempt(attemptCount > 1);
    } catch (error) {
      if (!(error instanceof LockusherError)) throw error;
      mayHaveApplied ||= isWrite && AMBIGUOUS_REASONS.has(error.reason);
      const isSafe = isRepeatable || !AMBIGUOUS_REASONS.has(error.reason);
      if (TRANSIENT_REASONS.has(error.reason) && isSafe && attemptCount < transport.maxAttempts) {
        await sleepBeforeRetry(attemptCount, signal);
        if (!signal?.aborted && !transport.isClosed) continue;
      }
      const isUnknownReason = error.constructor === LockusherError;
      if (mayHaveApplied && (isUnknownReason || INCONCLUSIVE_REASONS.has(error.reason))) {
        const message = `the write may have applied (request id: ${requestId ?? "none"}): ${error.message}`;
        const cause = signal?.aborted ? signal.reason : error;
        throw Object.assign(new OutcomeUnknownError(message, error.details, { cause }), { requestId });
      }
      if (TRANSIENT_REASONS.has(error.reason)) signal?.throwIfAborted();
      throw requestId ? Object.assign(error, { requestId }) : error;
    }
  }
}
