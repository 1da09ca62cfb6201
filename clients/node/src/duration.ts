import { InvalidArgumentError } from "./errors.js";

/** `toSeconds` is `Number` for the stock stubs and `BigInt` for the lock stubs. */
export function toDuration<Seconds>(milliseconds: number | undefined, toSeconds: (seconds: number) => Seconds) {
  if (milliseconds === undefined) return undefined;
  if (!Number.isFinite(milliseconds)) throw new InvalidArgumentError(`a duration must be finite: ${milliseconds}`);
  return { seconds: toSeconds(Math.trunc(milliseconds / 1000)), nanos: Math.trunc((milliseconds % 1000) * 1e6) };
}

export function toMilliseconds(duration?: { seconds: number | bigint; nanos: number }): number {
  return duration ? Number(duration.seconds) * 1000 + duration.nanos / 1e6 : 0;
}
