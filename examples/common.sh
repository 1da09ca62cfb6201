# shellcheck shell=bash
# Starts servers for the example scripts. The servers are killed and $work is deleted on exit, even after SIGKILL.

examples=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
PATH=$PATH:/usr/sbin

fail() { echo "$*" >&2; exit 1; }

if [[ -z ${LOCKUSHER:-} ]]; then
  cargo build --release --locked --manifest-path "$examples/../Cargo.toml"
  LOCKUSHER=${CARGO_TARGET_DIR:-$examples/../target}/release/lockusher
fi

work=$(mktemp -d -t lockusher-example-XXXXXX)
# Every child inherits descriptor 9, so this cleanup process reads EOF when the last child exits.
# shellcheck disable=SC2016
exec 9> >(exec setsid sh -c 'cat; rm -rf "$0"' "$work" >/dev/null 2>&1)
declare -A pid
trap '{ jobs -p | xargs -r kill -KILL; wait "${pid[@]}"; } 2>/dev/null || true; rm -rf "$work"' EXIT

# start_process NAME COMMAND...
start_process() {
  : >"$work/$1.log"
  setpriv --pdeathsig KILL "${@:2}" >>"$work/$1.log" 2>&1 &
  pid[$1]=$!
}

# wait_until NAME COMMAND...: retries COMMAND until it succeeds. Fails if process NAME exits, or after 120 s.
wait_until() {
  local deadline=$((SECONDS + 120))
  until "${@:2}" 2>/dev/null; do
    if ! kill -0 "${pid[$1]}" 2>/dev/null || ((SECONDS > deadline)); then
      fail "Failed to wait for $1 (${*:2}). Its log:"$'\n'"$(cat "$work/$1.log")"
    fi
    sleep 0.05
  done
}

# wait_for_log NAME PATTERN: waits for a match in the output of process NAME, and prints it.
wait_for_log() { wait_until "$1" grep -oP -m 1 -- "$2" "$work/$1.log"; }
get_address() { wait_for_log "$1" 'listening on \K[0-9.:]+'; }

# start_sidecar NAME ARGUMENTS...: starts a sidecar on free ports, and waits until it is ready.
start_sidecar() {
  start_process "$1" "$LOCKUSHER" "${@:2}" --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0
  local admin
  admin=$(wait_for_log "$1" 'admin on \K[0-9.:]+')
  wait_until "$1" http --fail --output /dev/null "$admin/readyz"
}

http() { curl --silent --show-error --noproxy '*' "$@"; }

# call_stock SIDECAR METHOD JSON: calls a StockService method, and prints the remaining stock.
call_stock() {
  http --fail --json "$3" "$(get_address "$1")/lockusher.v1.StockService/$2" | grep -oP '"remaining": *"\K\d+'
}

# build_example LANGUAGE: builds the language's examples, unless BUILT is set.
build_example() { [[ -n ${BUILT:-} ]] || "$examples/$1/build"; }
