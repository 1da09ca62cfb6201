// The scenario driver of the Node client. See scenarios/harness.py.

import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import * as lockusher from "lockusher";

interface Request {
  id: number;
  method: string;
  args: unknown[];
  options: Record<string, unknown>;
}

const DURATION_OPTIONS = ["wait", "ttl", "min_hold", "max_hold"];
const timeoutMs = Number(process.env.DRIVER_TIMEOUT ?? 10) * 1000;
const client = new lockusher.Client(undefined, { maxAttempts: Number(process.argv[2]), timeoutMs });
const commands = new Map<number, string>();
const leases = new Map<unknown, lockusher.Lease>();
const controllers = new Map<number, AbortController>();

const toCamelCase = (name: string) => name.replace(/_(.)/g, (_, letter) => letter.toUpperCase());
const toSnakeCase = (name: string) => name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);

function toJson(_: string, value: unknown) {
  if (typeof value === "bigint") return String(value);
  if (!value || typeof value !== "object" || Array.isArray(value)) return value;
  return Object.fromEntries(Object.entries(value).map(([name, field]) => [toSnakeCase(name), field]));
}

function emitEvent(id: number, fields: object) {
  console.log(JSON.stringify({ id, ...fields }, toJson));
}

function convertOptions(options: Record<string, unknown>) {
  return Object.fromEntries(
    Object.entries(options).map(([name, value]) => {
      if (DURATION_OPTIONS.includes(name)) return [`${toCamelCase(name)}Ms`, Number(value) * 1000];
      return [toCamelCase(name), name === "parent" ? leases.get(value) : value];
    }),
  );
}

async function runRequest({ id, method, args, options }: Request) {
  const controller = new AbortController();
  controllers.set(id, controller);
  const signal = options.total_timeout ? AbortSignal.timeout(Number(options.total_timeout) * 1000) : controller.signal;
  const callOptions = { ...convertOptions(options), signal };
  const name = args[0] as string;
  const doWork = async (lease: lockusher.Lease) => {
    leases.set(id, lease);
    const { leaseId, fencingToken, fencingTokens } = lease;
    emitEvent(id, { lease: { leaseId, fencingToken, fencingTokens } });
    lease.signal.addEventListener("abort", () => emitEvent(id, { stopped: true }));
    while (!commands.has(id)) await sleep(10, undefined, { signal: lease.signal });
    if (commands.get(id) === "fail") throw Object.assign(new Error("the work failed"), { name: "RuntimeError" });
  };
  switch (method) {
    case "list_error_reasons":
      return Object.values(lockusher).flatMap((value) => ("reason" in value ? [value.reason] : []));
    case "close":
      return client.close();
    case "lock":
      return client.withLock(name, doWork, callOptions);
    case "run_as_leader":
      return client.runAsLeader(name, doWork, callOptions);
    case "watch_lock":
      for await (const message of client.watchLock(name)) return message;
      return;
    case "force_release":
      return client.forceRelease(name, BigInt(args[1] as string), options);
  }
  const isCart = ["decr_stock", "reserve_stock"].includes(method) && "items" in options;
  const allArgs = [...(isCart ? [options.items] : args), callOptions];
  const call = Reflect.apply(Reflect.get(client, toCamelCase(method)), client, allArgs) as AsyncIterable<unknown>;
  return Symbol.asyncIterator in call ? Array.fromAsync(call) : call;
}

for await (const line of createInterface({ input: process.stdin })) {
  for (const request of JSON.parse(line) as Request[]) {
    const { id, method } = request;
    if (method === "finish" || method === "fail") commands.set(id, method);
    else if (method === "cancel") controllers.get(id)?.abort();
    else {
      runRequest(request).then(
        (result) => emitEvent(id, { result: result ?? null }),
        ({ name, message, reason, details, requestId }) => {
          const type = name === "AbortError" ? "Cancelled" : name;
          emitEvent(id, { error: { type, message, reason, details, requestId } });
        },
      );
    }
  }
}
process.exit();
