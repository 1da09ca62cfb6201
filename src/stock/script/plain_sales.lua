-- A fast path for batches of plain sales: one item each, with no buyer, buyer limit or earlier record. Redis
-- runs the whole script body on each call, so returning here saves the definitions below, which cost more than
-- a sale. `operations.sell` has the same effect.
-- A fragment of `BATCH` in mod.rs. The locals of the fragments before it are in scope.

local function has_any_record(hash, id, request_ids)
  local stored = call('HMGET', get_item_key(hash, id), unpack(request_ids))
  for i = 1, #stored do
    if stored[i] then
      return true
    end
  end
end

-- `fields` has five values for each operation. Returns nil, having written nothing, if one needs the general path.
local function run_plain_sales(fields)
  -- Tables are created at their usual size, because growing one reallocates it.
  local sales, keys, key_count = {}, { false, false }, 0
  local seen_request_ids = #fields > 5 and {}
  for i = 1, #fields, 5 do
    local id, request_id = fields[i + 1], fields[i + 2]
    if fields[i] ~= 'sell' or fields[i + 4] then
      return nil
    end
    local sale = sales[id]
    if not sale then
      sale = {
        key_index = key_count + 1, request_ids = { nil }, records = { nil, nil },
        remaining = 0, sold_quantity = 0, retention = 0,
      }
      sales[id], keys[key_count + 1], keys[key_count + 2] = sale, prefix .. id, get_item_key('item', id)
      key_count = key_count + 2
    end
    if request_id ~= '' then
      sale.request_ids[#sale.request_ids + 1] = request_id
      if seen_request_ids and seen_request_ids[request_id] then
        return nil
      elseif seen_request_ids then
        seen_request_ids[request_id] = true
      end
    end
  end

  local values = call('MGET', unpack(keys))
  for id, sale in next, sales do
    local counter, metadata, request_ids = values[sale.key_index], values[sale.key_index + 1], sale.request_ids
    -- `decode_metadata` would allocate a table for each item.
    local retention, has_older, reserved, limit = 0, false, 0, 0
    if metadata then
      retention, has_older, reserved, limit = unpack_values(metadata)
    end
    sale.remaining, sale.retention = counter and parse_counter(counter), retention
    if not sale.remaining or limit > 0 or request_ids[1] and (
      retention > 0 and has_any_record('requests', id, request_ids)
      or has_older and has_any_record('older-requests', id, request_ids)
      or reserved > 0 and has_any_record('reservations', id, request_ids)
    ) then
      return nil
    end
  end

  local replies = { false }
  for i = 1, #fields, 5 do
    local sale, request_id, quantity = sales[fields[i + 1]], fields[i + 2], fields[i + 3]
    local remaining, records = sale.remaining - quantity, sale.records
    if remaining < 0 then
      replies[(i + 4) / 5] = { ReplyCode.InsufficientStock, 0, sale.remaining }
    else
      replies[(i + 4) / 5], sale.remaining, sale.sold_quantity = remaining, remaining, sale.sold_quantity + quantity
      if request_id ~= '' then
        local count = #records
        records[count + 1] = request_id
        records[count + 2] = pack({ KIND_SALE, STATE_APPLIED, quantity, remaining, now })
      end
    end
  end

  for id, sale in next, sales do
    if sale.sold_quantity > 0 then
      call('DECRBY', keys[sale.key_index], format_integer(sale.sold_quantity))
    end
    if sale.records[1] then
      call('HSET', get_item_key('requests', id), unpack(sale.records))
      if sale.retention < record_retention then
        local item = decode_metadata({ id = id }, values[sale.key_index + 1])
        if item.retention == 0 and not item.has_older then
          call('ZADD', get_shard_key('chores'), now + record_retention, 'item:' .. id)
        end
        item.retention = record_retention
        write_metadata(item)
      end
    end
  end
  return replies
end

local plain_replies = has_writes and not is_rolled_back and not is_logging and run_plain_sales(operation_fields)
if plain_replies then
  return finish_batch(plain_replies)
end

