-- The sale log.
-- A fragment of `BATCH` in mod.rs. The locals of the fragments before it are in scope.

local log_length, is_log_trimmed, log_entries = is_logging and call('XLEN', log_key), false, {}

local function pairs_to_table(fields)
  local result = {}
  for i = 1, #fields, 2 do
    result[fields[i]] = fields[i + 1]
  end
  return result
end

-- The first entry that some consumer group has yet to acknowledge, as the two numbers of its id.
local function find_first_unacknowledged()
  local min_millis, min_sequence
  for _, fields in ipairs(call('XINFO', 'GROUPS', log_key)) do
    local group = pairs_to_table(fields)
    local pending = call('XPENDING', log_key, group.name)[2]
    local millis, sequence = (pending or group['last-delivered-id']):match('(%d+)-(%d+)')
    millis, sequence = tonumber(millis), tonumber(sequence) + (pending and 0 or 1)
    if not min_millis or millis < min_millis or (millis == min_millis and sequence < min_sequence) then
      min_millis, min_sequence = millis, sequence
    end
  end
  return min_millis, min_sequence
end

local function trim_log()
  local millis, sequence = find_first_unacknowledged()
  if millis then
    local id = format_integer(millis) .. '-' .. format_integer(sequence)
    -- The approximate trim is bounded in time. Where it finds nothing, the exact one has little to do.
    if call('XTRIM', log_key, 'MINID', '~', id) < 1000 then
      call('XTRIM', log_key, 'MINID', id)
    end
    log_length = call('XLEN', log_key)
  end
end

-- Returns an error reply if `count` more entries would exceed `log_limit`.
local function check_log_capacity(count)
  if not is_logging or log_length + #log_entries + count <= log_limit then
    return nil
  end
  if log_length > 0 and not is_log_trimmed then
    is_log_trimmed = true
    trim_log()
    return check_log_capacity(count)
  end
  return { ReplyCode.LogFull, log_key, log_limit }
end

-- Sets an item's counter and logs the change. Nothing else sets it while the log is enabled,
-- so the log's changes add up to the counter. `item.reserved` must already have its new value.
local function set_remaining(item, remaining, operation, request_id, quantity, buyer, line_count, reason)
  if is_logging then
    log_entries[#log_entries + 1] = {
      'operation', operation, 'stock_id', item.id, 'request_id', request_id, 'quantity', format_integer(quantity),
      'change', format_integer((remaining or 0) - (item.remaining or 0)), 'remaining', format_integer(remaining or 0),
      'buyer', buyer or '', 'lines', line_count or 1,
      'reserved', format_integer(remaining and item.reserved or 0), 'reason', reason or '',
    }
  end
  item.remaining = remaining
end

local function write_log()
  for i = 1, #log_entries do
    call('XADD', log_key, '*', unpack(log_entries[i]))
  end
  -- Trims once in 1,000 entries, not only at the limit, because a cluster has thousands of logs.
  if is_logging and log_length % 1000 + #log_entries >= 1000 then
    trim_log()
  end
end

