/** The base class, also thrown for a reason that has no type in this version. */
export class LockusherError extends Error {
  static readonly reason: string = "UNKNOWN";
  reason: string;
  details: Record<string, string>;
  /** The failed write's idempotency key: its `refundId` or `updateId` if it has one. */
  requestId?: string;

  constructor(message: string, details: Record<string, string> = {}, options?: ErrorOptions) {
    super(message, options);
    this.name = new.target.name;
    this.reason = new.target.reason;
    this.details = details;
  }
}

/** `wait` elapsed. */
export class LockBusyError extends LockusherError {
  static override readonly reason = "LOCK_BUSY";
}

/** The lease has ended or is about to. Stop the guarded work. */
export class LeaseLostError extends LockusherError {
  static override readonly reason = "LEASE_LOST";
}

/** `expected` did not match. */
export class StockChangedError extends LockusherError {
  static override readonly reason = "STOCK_CHANGED";
}

/** The item exists: give `expected` or `overwrite`. */
export class StockExistsError extends LockusherError {
  static override readonly reason = "STOCK_EXISTS";
}

/** The request id belongs to a different request. */
export class RequestIdReusedError extends LockusherError {
  static override readonly reason = "REQUEST_ID_REUSED";
}

/** Too few units remain. Nothing was taken. */
export class InsufficientStockError extends LockusherError {
  static override readonly reason = "INSUFFICIENT_STOCK";
}

/** The buyer's limit would be exceeded. Nothing was taken. */
export class BuyerLimitReachedError extends LockusherError {
  static override readonly reason = "BUYER_LIMIT_REACHED";
}

/** The request id was refunded or cancelled, or it expired. */
export class SaleCancelledError extends LockusherError {
  static override readonly reason = "SALE_CANCELLED";
}

/** The reservation is already a sale. */
export class ReservationConfirmedError extends LockusherError {
  static override readonly reason = "RESERVATION_CONFIRMED";
}

/** `items` has more than is reserved or refundable. */
export class QuantityExceededError extends LockusherError {
  static override readonly reason = "QUANTITY_EXCEEDED";
}

/** Units are reserved, so `basis` is required. */
export class OpenReservationsError extends LockusherError {
  static override readonly reason = "OPEN_RESERVATIONS";
}

/** The sidecar has no --redis. */
export class StockDisabledError extends LockusherError {
  static override readonly reason = "STOCK_DISABLED";
}

/** The semaphore is in use with a different `permits`. */
export class PermitsMismatchError extends LockusherError {
  static override readonly reason = "PERMITS_MISMATCH";
}

/** The lock is in use by a recipe that ignores this sidecar's znodes. */
export class IncompatibleRecipeError extends LockusherError {
  static override readonly reason = "INCOMPATIBLE_RECIPE";
}

/** The holder is not a lockusher sidecar. */
export class ForeignHolderError extends LockusherError {
  static override readonly reason = "FOREIGN_HOLDER";
}

/** The message names the invalid field. */
export class InvalidArgumentError extends LockusherError {
  static override readonly reason = "INVALID_ARGUMENT";
}

/** The item does not exist. */
export class UnknownStockError extends LockusherError {
  static override readonly reason = "UNKNOWN_STOCK";
}

/** A partial refund names no recorded sale. */
export class UnknownSaleError extends LockusherError {
  static override readonly reason = "UNKNOWN_SALE";
}

/** No reservation has the request id. */
export class UnknownReservationError extends LockusherError {
  static override readonly reason = "UNKNOWN_RESERVATION";
}

/** No holder has the fencing token. */
export class NoSuchHolderError extends LockusherError {
  static override readonly reason = "NO_SUCH_HOLDER";
}

/** The sidecar or the sale log is full. */
export class LimitReachedError extends LockusherError {
  static override readonly reason = "LIMIT_REACHED";
}

/** ZooKeeper's transaction ids no longer fit a fencing token. */
export class TokensExhaustedError extends LockusherError {
  static override readonly reason = "TOKENS_EXHAUSTED";
}

/** The bearer token is missing or wrong. */
export class UnauthenticatedError extends LockusherError {
  static override readonly reason = "UNAUTHENTICATED";
}

/** ZooKeeper denied the sidecar access. */
export class ZooKeeperDeniedError extends LockusherError {
  static override readonly reason = "ZOOKEEPER_DENIED";
}

/** ZooKeeper can't serve the call. */
export class ZooKeeperUnavailableError extends LockusherError {
  static override readonly reason = "ZOOKEEPER_UNAVAILABLE";
}

/** Redis can't serve the call. */
export class RedisUnavailableError extends LockusherError {
  static override readonly reason = "REDIS_UNAVAILABLE";
}

/** The sidecar is draining. */
export class ShuttingDownError extends LockusherError {
  static override readonly reason = "SHUTTING_DOWN";
}

/** Redis lost acknowledged writes, and the item needs a recount. */
export class StockRolledBackError extends LockusherError {
  static override readonly reason = "STOCK_ROLLED_BACK";
}

/** The item's value in Redis is not a valid integer. */
export class StockCorruptError extends LockusherError {
  static override readonly reason = "STOCK_CORRUPT";
}

/** A write may have applied. Repeat the call with the error's request id. */
export class OutcomeUnknownError extends LockusherError {
  static override readonly reason = "OUTCOME_UNKNOWN";
}

/** The sidecar is unreachable, or did not respond in time. */
export class SidecarUnavailableError extends LockusherError {
  static override readonly reason = "SIDECAR_UNAVAILABLE";
}
