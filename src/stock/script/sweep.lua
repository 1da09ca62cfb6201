-- Runs the due tasks of the cleanup schedule. It changes no stock, so it needs no lock.
-- Returns whether more tasks may be due, whether a reservation expires within ARGV[4] milliseconds, and the ids of
-- items that have expired reservations.

local schedule_key, page_size = get_shard_key('chores'), tonumber(ARGV[2])

-- Each task starts with a deletion, after which Redis lets a script write even above maxmemory.
local function rotate_records(id)
  local newer_key, older_key = get_item_key('requests', id), get_item_key('older-requests', id)
  call('UNLINK', older_key)
  local item = decode_metadata({ id = id }, call('GET', get_item_key('item', id)))
  item.has_older = call('EXISTS', newer_key) == 1
  if item.has_older then
    call('RENAME', newer_key, older_key)
    call('ZADD', schedule_key, now + item.retention, 'item:' .. id)
  end
  item.retention = 0
  write_metadata(item)
end

local function delete_batch_record(sidecar_id)
  local packed = call('HGET', get_shard_key('batches'), sidecar_id)
  local retained_until = packed and select(2, unpack_values(packed)) + BATCH_RETENTION_MS or 0
  if retained_until > now then
    call('ZADD', schedule_key, retained_until, 'sidecar:' .. sidecar_id)
  else
    call('HDEL', get_shard_key('batches'), sidecar_id)
  end
end

local due_tasks = call('ZRANGEBYSCORE', schedule_key, '-inf', now, 'LIMIT', 0, page_size)
for _, task in ipairs(due_tasks) do
  call('ZREM', schedule_key, task)
  local kind, name = task:match('^(%a+):(.*)$')
  if kind == 'item' then
    rotate_records(name)
  elseif kind == 'sidecar' then
    delete_batch_record(name)
  end
end

local expiries_key, offset = get_shard_key('lapses'), ARGV[3]
local is_expiry_near = call('ZCOUNT', expiries_key, '-inf', now + ARGV[4]) > 0
local stock_ids = is_expiry_near and call('ZRANGEBYSCORE', expiries_key, '-inf', now, 'LIMIT', offset, page_size) or {}
return { #due_tasks == page_size and 1 or 0, is_expiry_near and 1 or 0, stock_ids }
