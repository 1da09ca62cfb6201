-- Ensures that a write batch applies at most once, before its deadline, and to a verified dataset.
-- The script returns a status, Redis's time, the replies or an error message, and the dataset's last sequence
-- number, id and rollback id.
-- A fragment of `BATCH` in mod.rs. The locals of the fragments before it are in scope.

local batches_key, dataset = get_shard_key('batches'), nil

local function finish_batch(replies)
  if not has_writes then
    return { 'applied', now, replies, 0, 0, 0 }
  end
  call('HSET', batches_key, sidecar_id, pack(batch_id, now, replies))
  return { 'applied', now, replies, dataset[LAST_SEQUENCE], dataset[DATASET_ID], dataset[ROLLBACK_ID] }
end

if has_writes then
  -- A sidecar has one batch in flight for each slot, so it can resend only its last.
  local stored = call('HGET', batches_key, sidecar_id)
  local last_id = stored and select(2, cmsgpack.unpack_one(stored)) or 0
  local is_resend = last_id == batch_id
  local stored_replies = is_resend and select(3, unpack_values(stored))
  if not is_resend and (batch_id < last_id or now >= deadline or now < sampled_at) then
    return { 'expired', now, '', 0, 0, 0 }
  end

  dataset = load_dataset()
  if not dataset or dataset[REPLICATION_ID] ~= replication_id or not contains_sequence(dataset, checkpoint) then
    return { 'unverified', now, '', 0, 0, 0 }
  end

  -- A Redis that rejects writes rejects the first, before anything has changed. For a resent batch, this write
  -- gives WAIT something to wait for. For a new one, it marks the batch as started.
  local added = redis.pcall('HSET', batches_key, sidecar_id, pack(batch_id, now, stored_replies))
  if type(added) == 'table' then
    return { 'rejected', now, added.err, 0, 0, 0 }
  elseif is_resend then
    return stored_replies and finish_batch(stored_replies) or redis.error_reply('ERR the batch failed midway')
  elseif added == 1 then
    call('ZADD', get_shard_key('chores'), now + BATCH_RETENTION_MS, 'sidecar:' .. sidecar_id)
  end
  dataset[LAST_SEQUENCE] = dataset[LAST_SEQUENCE] + 1
  call('SET', dataset_key, pack(dataset))
end

local is_rolled_back = has_writes and dataset[ROLLBACK_ID] ~= 0

-- The sale log is enabled wherever its stream exists, so a sidecar without --stock-log leaves no gap.
local log_key = get_shard_key('log')
local is_logging = is_log_requested or call('EXISTS', log_key) == 1

