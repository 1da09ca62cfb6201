-- The arguments of the batch script. Times are milliseconds on Redis's clock.
-- A fragment of `BATCH` in mod.rs. The locals of the fragments before it are in scope.

local sidecar_id, -- identifies this run of the sidecar
  batch_id, -- increases with each new batch of that run
  has_writes,
  sampled_at, -- Redis's time when the sidecar last read it; an earlier `now` means that the clock stepped back
  deadline, -- the batch is not applied from this time on
  record_retention, -- --request-id-ttl
  is_log_requested, -- --stock-log
  log_limit, -- --stock-log-limit
  replication_id, -- as the sidecar read it on this connection
  checkpoint = -- the sequence number of the sidecar's last acknowledged batch in this slot, or 0
  unpack_values(ARGV[2])

-- Five values for each operation: its name, item id, request id, quantity, and options or false.
local operation_fields = unpack_values(ARGV[3])

