// Connection settings, single calls, and the decoding of gRPC errors.

import { addAbortListener } from "node:events";
import { readFileSync } from "node:fs";
import { isIP } from "node:net";
import { checkServerIdentity } from "node:tls";
import { BinaryReader, WireType } from "@bufbuild/protobuf/wire";
import * as grpc from "@grpc/grpc-js";
import * as errors from "./errors.js";

/** Each file defaults to the LOCKUSHER_ variable of the same name. */
export interface ClientOptions {
  tokenFile?: string;
  tlsCa?: string;
  clientCert?: string;
  clientKey?: string;
  /** How long to wait for each attempt's response, in addition to `waitMs`. Default: 10,000. */
  timeoutMs?: number;
  /** Default: 6. */
  maxAttempts?: number;
}

export interface CallOptions {
  /** Cancels the call and its retries. A write that may have been sent then throws `OutcomeUnknownError`. */
  signal?: AbortSignal;
}

export interface Method<Request, Response> {
  path: string;
  requestSerialize(request: Request): Buffer;
  responseDeserialize(bytes: Buffer): Response;
}

const ERROR_TYPES = new Map(Object.values(errors).map((errorType) => [errorType.reason, errorType]));
const CHANNEL_OPTIONS = {
  // gRPC's default backoff grows to 2 minutes, and a sidecar restarts in seconds.
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 500,
  "grpc.max_receive_message_length": -1,
  "grpc.enable_http_proxy": 0,
  // gRPC has no option for TCP keepalive. On a half-open connection, a ping causes a TCP reset.
  "grpc.keepalive_time_ms": 10_000,
  // The longest possible ttl. A ping timeout closes the connection, which frees its locks, so every lease of a
  // frozen sidecar must have passed its deadline by then.
  "grpc.keepalive_timeout_ms": 30 * 60_000,
};

export class Transport {
  readonly timeoutMs: number;
  readonly maxAttempts: number;
  isClosed = false;
  readonly #client: grpc.Client;
  readonly #metadata = new grpc.Metadata();
  readonly #streams = new Set<grpc.ClientReadableStream<unknown>>();

  constructor(address: string | undefined, options: ClientOptions) {
    this.timeoutMs = options.timeoutMs ?? 10_000;
    this.maxAttempts = options.maxAttempts ?? 6;
    const token = readFileOption(options.tokenFile, "TOKEN_FILE");
    const ca = readFileOption(options.tlsCa, "TLS_CA");
    const certificate = readFileOption(options.clientCert, "CLIENT_CERT");
    const key = readFileOption(options.clientKey, "CLIENT_KEY");
    if (!certificate !== !key) throw new TypeError("clientCert and clientKey must be set together");
    if (token) this.#metadata.set("authorization", `Bearer ${token.toString().trim().split("\n")[0].trim()}`);

    address ||= process.env.LOCKUSHER_ADDRESS || "127.0.0.1:7600";
    const target = address.replace(/^https?:\/\/|\/$/g, "");
    const channelOptions: grpc.ChannelOptions = { ...CHANNEL_OPTIONS };
    let credentials = grpc.credentials.createInsecure();
    if (address.startsWith("https://") || ca || certificate) {
      const host = target.replace(/:\d+$/, "").replace(/^\[|\]$/g, "");
      const verifyOptions: grpc.VerifyOptions = {};
      if (isIP(host)) {
        // gRPC sends the host as the TLS server name, and Node rejects an IP address there.
        channelOptions["grpc.ssl_target_name_override"] = "localhost";
        verifyOptions.checkServerIdentity = (_, serverCertificate) => checkServerIdentity(host, serverCertificate);
      }
      credentials = grpc.credentials.createSsl(ca, key, certificate, verifyOptions);
    }
    this.#client = new grpc.Client(target, credentials, channelOptions);
  }

  close(): void {
    this.isClosed = true;
    for (const stream of this.#streams) stream.cancel();
    this.#client.close();
  }

  sendRequest<Request, Response>(
    method: Method<Request, Response>,
    request: Request,
    timeoutMs = this.timeoutMs,
    signal?: AbortSignal,
  ): Promise<Response> {
    return new Promise((resolve, reject) => {
      const call = this.#client.makeUnaryRequest(
        method.path,
        (bytes: Buffer) => bytes,
        method.responseDeserialize,
        encodeRequest(method, request),
        this.#metadata,
        { deadline: Date.now() + timeoutMs },
        (error, response) => {
          abortListener?.[Symbol.dispose]();
          if (error) reject(decodeError(error));
          else resolve(response as Response);
        },
      );
      const abortListener = signal && addAbortListener(signal, () => call.cancel());
    });
  }

  openStream<Request, Response>(
    method: Method<Request, Response>,
    request: Request,
  ): grpc.ClientReadableStream<Response> {
    const stream = this.#client.makeServerStreamRequest(
      method.path,
      (bytes: Buffer) => bytes,
      method.responseDeserialize,
      encodeRequest(method, request),
      this.#metadata,
    );
    this.#streams.add(stream);
    // A cancellation emits an error, which must have a listener after the reader has gone.
    stream.on("error", () => {}).on("status", () => this.#streams.delete(stream));
    return stream;
  }
}

function readFileOption(path: string | undefined, variable: string): Buffer | null {
  path ||= process.env[`LOCKUSHER_${variable}`];
  return path ? readFileSync(path) : null;
}

/** gRPC would report a value such as a quantity of 1.5 as INTERNAL, which means an unknown outcome. */
function encodeRequest<Request>(method: Method<Request, unknown>, request: Request): Buffer {
  try {
    return method.requestSerialize(request);
  } catch (cause) {
    throw new errors.InvalidArgumentError(`can't encode the request of ${method.path}: ${cause}`, {}, { cause });
  }
}

export function createError(reason: string, message: string, details: Record<string, string>): errors.LockusherError {
  const errorType = ERROR_TYPES.get(reason) ?? errors.LockusherError;
  return Object.assign(new errorType(message, details), { reason });
}

/** An error that has no reason did not come from the sidecar. */
export function decodeError(error: grpc.StatusObject): errors.LockusherError {
  const [reason] = error.metadata.get("lockusher-reason");
  if (!reason) return new errors.SidecarUnavailableError(`${grpc.status[error.code]}: ${error.details}`);
  // The field numbers are those of Status.details, Any.value, ErrorInfo.metadata, and a map entry.
  const entries = (error.metadata.get("grpc-status-details-bin") as Buffer[])
    .flatMap((status) => readFields(status, 3))
    .filter((detail) => readText(detail, 1).endsWith("/google.rpc.ErrorInfo"))
    .flatMap((detail) => readFields(detail, 2))
    .flatMap((errorInfo) => readFields(errorInfo, 3))
    .map((entry) => [readText(entry, 1), readText(entry, 2)]);
  return createError(String(reason), error.details, Object.fromEntries(entries));
}

function readFields(message: Uint8Array, fieldNumber: number): Uint8Array[] {
  const reader = new BinaryReader(message);
  const values = [];
  while (reader.pos < reader.len) {
    const [number, wireType] = reader.tag();
    if (number === fieldNumber && wireType === WireType.LengthDelimited) values.push(reader.bytes());
    else reader.skip(wireType);
  }
  return values;
}

function readText(message: Uint8Array, fieldNumber: number): string {
  return Buffer.concat(readFields(message, fieldNumber)).toString();
}
