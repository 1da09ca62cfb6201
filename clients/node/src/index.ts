export { Client } from "./client.js";
export * from "./errors.js";
export type { Lease, LockOptions } from "./lease.js";
export type { Items, PageOptions, SaleOptions, WriteOptions } from "./stock-methods.js";
export { lock as lockProto, stock as stockProto } from "./stubs.js";
export type { CallOptions, ClientOptions } from "./transport.js";
