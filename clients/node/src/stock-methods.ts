import { randomUUID } from "node:crypto";
import { Batcher, type BatchField } from "./batcher.js";
import { toDuration, toMilliseconds } from "./duration.js";
import { InvalidArgumentError } from "./errors.js";
import { retryCall, type CallKind } from "./retry.js";
import { stock } from "./stubs.js";
import { Transport, type CallOptions, type ClientOptions, type Method } from "./transport.js";

const service = stock.StockServiceService;
// The sidecar's default.
const DEFAULT_WAIT_MS = 5000;
const BASES = { available: stock.StockBasis.STOCK_BASIS_AVAILABLE, on_hand: stock.StockBasis.STOCK_BASIS_ON_HAND };

/** Quantities by stock id. */
export type Items = Record<string, number>;

export interface PageOptions extends CallOptions {
  pageSize?: number;
}

export interface WriteOptions extends CallOptions {
  /** How long to wait for the item's lock. Default: 5,000. */
  waitMs?: number;
  /** The caller's exclusive lease on the item's lock. */
  leaseId?: string;
}

interface KeyedOptions extends WriteOptions {
  /** The idempotency key. Default: a random one. */
  requestId?: string;
}

export interface SaleOptions extends KeyedOptions {
  buyer?: string;
}

type SaleArguments<Options> = [stockId: string, quantity: number, options?: Options] | [items: Items, options?: Options];

interface StockRequest {
  stockId: string;
  leaseId?: string;
  requestId?: string;
  refundId?: string;
  updateId?: string;
}

/** The stock calls of `Client`. */
export class StockMethods {
  protected readonly transport: Transport;
  readonly #batcher: Batcher;

  /** `address` defaults to LOCKUSHER_ADDRESS, and then to 127.0.0.1:7600. */
  constructor(address?: string, options: ClientOptions = {}) {
    this.transport = new Transport(address, options);
    this.#batcher = new Batcher(this.transport);
  }

  /** Sells a quantity of one item, or a cart, all or none. */
  async decrStock(...sale: SaleArguments<SaleOptions>) {
    const fields = toSaleFields(sale);
    return this.#runOperation("decr", service.decrStock, stock.DecrStockRequest.fromPartial(fields), fields);
  }

  /** Adds stock to an item. */
  async incrStock(stockId: string, quantity: number, options: KeyedOptions = {}) {
    const request = stock.IncrStockRequest.fromPartial({ ...toKeyedFields(options), stockId, quantity });
    return this.#runOperation("incr", service.incrStock, request, options);
  }

  /** Creates an item. With `expected` or `overwrite`, sets its count. */
  async setStock(
    stockId: string,
    quantity: number,
    options: KeyedOptions & { expected?: number; overwrite?: boolean; basis?: "available" | "on_hand" } = {},
  ) {
    requireInteger("quantity", quantity);
    const basis = options.basis && BASES[options.basis];
    if (options.basis && !basis) throw new InvalidArgumentError(`basis is not available or on_hand: ${options.basis}`);
    const request = stock.SetStockRequest.fromPartial({ ...toKeyedFields(options), stockId, quantity, basis });
    return this.#runOperation("set", service.setStock, request, options);
  }

  /** Reads an item. */
  async getStock(stockId: string, { signal }: CallOptions = {}) {
    return this.#runOperation("get", service.getStock, { stockId }, { waitMs: 0, signal }, "read");
  }

  /** Restores the sale `requestId`, or only `items` of it. */
  async refundStock(
    stockId: string,
    requestId: string,
    options: WriteOptions & { items?: Items; refundId?: string } = {},
  ) {
    const refundId = options.refundId || (options.items && randomUUID());
    const request = stock.RefundStockRequest.fromPartial({ ...toFields(options), stockId, requestId, refundId });
    return this.#runOperation("refund", service.refundStock, request, options);
  }

  /** Takes stock that is restored unless it is confirmed within `ttlMs`. */
  async reserveStock(...sale: SaleArguments<SaleOptions & { ttlMs?: number }>) {
    const fields = toSaleFields(sale);
    return this.#runOperation("reserve", service.reserveStock, stock.ReserveStockRequest.fromPartial(fields), fields);
  }

  /** Changes an open reservation's items or expiry time. */
  async updateReservation(
    stockId: string,
    requestId: string,
    options: WriteOptions & { items?: Items; ttlMs?: number; updateId?: string } = {},
  ) {
    const updateId = options.updateId || randomUUID();
    const request = stock.UpdateReservationRequest.fromPartial({ ...toFields(options), stockId, requestId, updateId });
    return this.#runOperation("update", service.updateReservation, request, options);
  }

  /** Turns a reservation, or only `items` of it, into a sale. */
  async confirmReservation(stockId: string, requestId: string, options: WriteOptions & { items?: Items } = {}) {
    const request = stock.ConfirmReservationRequest.fromPartial({ ...toFields(options), stockId, requestId });
    return this.#runOperation("confirm", service.confirmReservation, request, options);
  }

  /** Restores an unconfirmed reservation. */
  async cancelReservation(stockId: string, requestId: string, options: WriteOptions = {}) {
    const request = stock.CancelReservationRequest.fromPartial({ ...toFields(options), stockId, requestId });
    return this.#runOperation("cancel", service.cancelReservation, request, options);
  }

  /** Records a write-off (a negative `delta`) or a late return. */
  async adjustStock(stockId: string, delta: number, options: SaleOptions & { reason?: string } = {}) {
    const request = stock.AdjustStockRequest.fromPartial({ ...toKeyedFields(options), stockId, delta });
    return this.#runOperation("adjust", service.adjustStock, request, options);
  }

  /** Limits each buyer's quantity of an item. Zero removes the limit. */
  async setBuyerLimit(stockId: string, limit: number, options: WriteOptions = {}) {
    requireInteger("limit", limit);
    const request = stock.SetBuyerLimitRequest.fromPartial({ ...toFields(options), stockId, limit });
    return this.#runOperation("setBuyerLimit", service.setBuyerLimit, request, options, "unrepeatable");
  }

  /** Returns the state of a request id. */
  async lookupRequest(stockId: string, requestId: string, { signal }: CallOptions = {}) {
    const request = { stockId, requestId };
    return this.#runOperation("lookup", service.lookupRequest, request, { waitMs: 0, signal }, "read");
  }

  /** Deletes an item with its records and reservations. */
  async deleteStock(stockId: string, options: WriteOptions = {}) {
    const request = stock.DeleteStockRequest.fromPartial({ ...toFields(options), stockId });
    return this.#runOperation("delete", service.deleteStock, request, options, "unrepeatable");
  }

  /** Resumes all rolled-back items at their present counts. */
  async acceptRollback({ signal }: CallOptions = {}) {
    return this.runCall(service.acceptRollback, {}, "unrepeatable", signal);
  }

  /** Sends `operations` unchanged. Each result is a response or a `refusal`. */
  async batchStock(operations: stock.DeepPartial<stock.StockOperation>[], { signal }: CallOptions = {}) {
    const request = stock.BatchStockRequest.fromPartial({ operations });
    const waitMs = request.operations
      .flatMap((operation) => Object.values(operation))
      .filter((fields) => fields && "wait" in fields)
      .reduce((maxMs, { wait }) => Math.max(maxMs, wait ? toMilliseconds(wait) : DEFAULT_WAIT_MS), 0);
    return this.runCall(service.batchStock, request, "unrepeatable", signal, waitMs);
  }

  /** Iterates over the items, in no order. An item may appear twice. */
  async *listStock(prefix = "", { pageSize = 0, signal }: PageOptions = {}) {
    for await (const page of this.iteratePages(service.listStock, { prefix, pageSize, pageToken: "" }, signal)) {
      yield* page.items;
    }
  }

  /** Iterates over an item's open reservations. */
  async *listReservations(stockId: string, { pageSize = 0, signal }: PageOptions = {}) {
    const request = { stockId, pageSize, pageToken: "" };
    for await (const page of this.iteratePages(service.listReservations, request, signal)) yield* page.reservations;
  }

  protected runCall<Request, Response>(
    method: Method<Request, Response>,
    request: Request,
    kind: CallKind,
    signal?: AbortSignal,
    waitMs = 0,
  ) {
    const { transport } = this;
    const timeoutMs = transport.timeoutMs + waitMs;
    return retryCall(transport, { kind, signal }, () => transport.sendRequest(method, request, timeoutMs, signal));
  }

  protected async *iteratePages<Request extends { pageToken: string }, Page extends { nextPageToken: string }>(
    method: Method<Request, Page>,
    request: Request,
    signal?: AbortSignal,
  ): AsyncGenerator<Page> {
    do {
      const page = await this.runCall(method, request, "read", signal);
      request.pageToken = page.nextPageToken;
      yield page;
    } while (request.pageToken);
  }

  #runOperation<Request extends StockRequest, Response>(
    field: BatchField,
    method: Method<Request, Response>,
    request: Request,
    { waitMs = DEFAULT_WAIT_MS, signal }: WriteOptions,
    kind: CallKind = "idempotent",
  ): Promise<Response> {
    const { transport } = this;
    const timeoutMs = transport.timeoutMs + Math.max(waitMs, 0);
    const requestId = request.refundId || request.updateId || request.requestId;
    const sendAlone = () => transport.sendRequest(method, request, timeoutMs, signal);
    // Retries are not batched, so that they get their full `waitMs`.
    return retryCall(transport, { kind, requestId, signal }, (isRetry) =>
      isRetry ? sendAlone() : this.#batcher.sendCall(field, request, sendAlone, signal),
    );
  }
}

/** For a field in which a missing value would be sent as a valid 0. */
function requireInteger(field: string, value: number): void {
  if (!Number.isSafeInteger(value)) throw new InvalidArgumentError(`${field} is not an integer: ${value}`, { field });
}

function toFields<Options extends WriteOptions & { items?: Items; ttlMs?: number }>(options: Options) {
  const { items, ...fields } = options;
  const lines = items && Object.entries(items).map(([stockId, quantity]) => ({ stockId, quantity }));
  // The sidecar reads an empty list as "all items".
  if (lines?.length === 0) throw new InvalidArgumentError("items is empty: give at least one item, or omit it");
  return { ...fields, items: lines, wait: toDuration(options.waitMs, Number), ttl: toDuration(options.ttlMs, Number) };
}

function toKeyedFields<Options extends KeyedOptions>(options: Options) {
  return { ...toFields(options), requestId: options.requestId || randomUUID() };
}

function toSaleFields(sale: SaleArguments<SaleOptions>) {
  const [subject, second, third] = sale;
  return typeof subject === "string"
    ? toKeyedFields({ ...third, stockId: subject, quantity: second as number })
    : toKeyedFields({ ...(second as SaleOptions), items: subject });
}
