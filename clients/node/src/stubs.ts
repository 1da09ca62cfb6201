export * as lock from "./generated/lock/lockusher/v1/lock.js";
export * as stock from "./generated/stock/lockusher/v1/stock.js";
